"""Modular beside torch.optim, as parameters, groups and state change under it."""

import copy
import pickle

import pytest
import torch
from torch import nn

import optzero
from optzero import nodes as n

SHAPES = [(3, 4), (4,), (2, 2)]


def twins(dtype=torch.float64):
    torch.manual_seed(0)
    ours = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in SHAPES]
    return ours, copy.deepcopy(ours)


def step(*optimizers, idle=()):
    seed = torch.randint(10**6, ()).item()
    for optimizer in optimizers:
        generator = torch.Generator().manual_seed(seed)
        for index, p in enumerate(p for group in optimizer.param_groups for p in group["params"]):
            grad = torch.randn(p.shape, generator=generator).to(p)
            p.grad = None if index in idle or not p.requires_grad else grad
        optimizer.step()


def pair(dtype=torch.float64):
    ours, theirs = twins(dtype)
    return ours, theirs, optzero.build(ours, preset="adamw"), torch.optim.AdamW(theirs)


def agree(ours, theirs, tolerance=1e-12):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def test_each_parameter_counts_its_own_steps():
    ours, theirs, *optimizers = pair()
    for idle in ([1, 2], [], [0], [0, 1, 2], [1], []):
        step(*optimizers, idle=idle)
        agree(ours, theirs)


def test_a_frozen_parameter_has_no_state_until_it_thaws():
    ours, theirs = twins()
    for params in (ours, theirs):
        params[0].requires_grad_(False)
    optimizers = optzero.build(ours, preset="adamw"), torch.optim.AdamW(theirs)
    step(*optimizers)
    assert ours[0] not in optimizers[0].state
    for params in (ours, theirs):
        params[0].requires_grad_(True)
    step(*optimizers)
    agree(ours, theirs)


@pytest.mark.parametrize("edit", ["clear", "delete", "replace", "rebind data", "zero"])
def test_edits_to_the_state_are_noticed(edit):
    ours, theirs, *optimizers = pair()
    step(*optimizers)
    for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
        entries = optimizer.state[params[1]]
        if edit == "clear":
            optimizer.state.clear()
        elif edit == "delete":
            del optimizer.state[params[1]]
        for key, tensor in list(entries.items()):
            if edit == "replace":
                entries[key] = torch.zeros_like(tensor)
            elif edit == "rebind data":
                tensor.data = torch.zeros_like(tensor)
            elif edit == "zero":
                tensor.zero_()
    step(*optimizers)
    step(*optimizers)
    agree(ours, theirs)


def test_the_model_may_change_dtype_after_construction():
    ours, theirs, *optimizers = pair(torch.float32)
    for param in ours + theirs:
        param.data = param.data.double()
    step(*optimizers)
    agree(ours, theirs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_model_may_move_to_a_gpu_in_the_middle_of_a_run():
    ours, theirs, *optimizers = pair()
    step(*optimizers)
    for param in ours:
        param.data = param.data.cuda()
    step(*optimizers)
    agree([param.cpu() for param in ours], theirs)


def test_an_added_group_starts_in_adagrad():
    ours, theirs = twins()
    optimizers = optzero.build(ours[:2], preset="adagrad"), torch.optim.Adagrad(theirs[:2])
    step(*optimizers)
    late = torch.optim.Adagrad(theirs[2:], lr=0.5)
    optimizers[0].add_param_group({"params": ours[2], "lr": 0.5})
    optimizers[1].add_param_group(late.param_groups[0])
    optimizers[1].state.update(late.state)
    step(*optimizers)
    agree(ours, theirs)


def test_an_added_group_restarts_lbfgs_with_a_warning():
    ours, _ = twins()

    def closure(params):
        return lambda: sum((param**4).sum() for param in params)

    optimizer = optzero.build(ours[:2], preset="lbfgs")
    for _ in range(3):
        optimizer.step(closure(ours))
    with pytest.warns(optzero.ChainWarning, match="LBFGS restarts"):
        optimizer.add_param_group({"params": ours[2:]})
    fresh = copy.deepcopy(ours)
    optimizer.step(closure(ours))
    optzero.build(fresh, preset="lbfgs").step(closure(fresh))
    agree(ours, fresh, 0)


@pytest.mark.parametrize(
    ("chain", "group", "message"),
    [
        (["Adam"], {"weight_decay": 0.1}, "Add WeightDecay"),
        (["Adam"], {"betas": (0.9, 1.5)}, r"1.5 is not in \[0, 1\)"),
        (["Adam"], {"lr": float("nan")}, "param_groups.1.lr"),
        (["Adam"], {"nodes": {"Adm": {"eps": 1}}}, "Did you mean Adam"),
        (["Adam"], {"nodes": {"Adam": {"esp": 1}}}, "Did you mean eps"),
        ([{"Mul": 2}], {"nodes": {"Mul": {"inputs": [3]}}}, "or an operand. Use Split"),
        (["Adam"], {"maximize": True}, "maximize"),
        (["LBFGS", "StrongWolfe"], {"lr": 0.5}, "StrongWolfe sees its parameters as one vector"),
    ],
)
def test_a_bad_group_is_refused_and_not_added(chain, group, message):
    ours, _ = twins()
    optimizer = optzero.build(ours[:2], chain=chain, lr=0.1)
    with pytest.raises(optzero.ConfigError, match=message):
        optimizer.add_param_group({"params": ours[2:], **group})
    assert len(optimizer.param_groups) == 1 and ours[2] not in optimizer.state


def test_a_word_in_a_group_that_no_node_takes_draws_a_warning():
    with pytest.warns(optzero.ChainWarning, match="sets momentum, but no node"):
        optzero.build([{"params": twins()[0], "momentum": 0.5}], preset="adam")


def test_config_groups_equal_torch_groups_under_a_momentum_schedule():
    ours, theirs = twins()
    rule = {"match": {"max_ndim": 1}, "weight_decay": 0, "nodes": {"Adam": {"beta2": 0.5}}}
    optimizers = [
        optzero.build(ours, preset="adamw", groups=[rule]),
        torch.optim.AdamW(
            [{"params": theirs[::2]}, {"params": theirs[1], "weight_decay": 0, "betas": (0.9, 0.5)}]
        ),
    ]
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9) for o in optimizers]
    for _ in range(6):
        step(*optimizers)
        for schedule in schedules:
            schedule.step()
    agree(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_add_up_in_low_precision(dtype):
    param = torch.ones(1000, dtype=dtype, requires_grad=True)
    optimizer = optzero.build([param], preset="adamw", lr=0.001, weight_decay=0.1)
    param.grad = torch.zeros_like(param)
    for _ in range(1000):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx((1 - 1e-4) ** 1000, abs=2**-9)


def test_one_float16_weight_with_zero_gradient_stays_put():
    param = torch.ones(1, dtype=torch.float16, requires_grad=True)
    param.grad = torch.zeros_like(param)
    optzero.build([param], preset="adam").step()
    assert param.item() == 1


def test_state_dtype_is_what_is_stored():
    ours, theirs = twins(torch.float32)
    optimizers = (
        optzero.build(ours, chain=["Adam"], lr=1e-3, state_dtype="bfloat16"),
        torch.optim.Adam(theirs),
    )
    for _ in range(3):
        step(*optimizers)
    assert optimizers[0].state[ours[0]]["0.Adam.mean"].dtype == torch.bfloat16
    agree(ours, theirs, 3e-3 * 2**-7)  # Three steps of lr, each off by a bfloat16 rounding.


def test_sparse_gradients_are_taken_as_dense_ones():
    torch.manual_seed(0)
    ours, theirs = nn.Embedding(5, 2, sparse=True), nn.Embedding(5, 2)
    theirs.load_state_dict(ours.state_dict())
    for model, optimizer in (
        (ours, optzero.build(ours, preset="adam")),
        (theirs, torch.optim.Adam(theirs.parameters())),
    ):
        model(torch.tensor([1, 1, 3])).square().sum().backward()
        optimizer.step()
    agree(ours.weight, theirs.weight, 1e-6)


def test_integer_parameters_are_refused_by_name():
    with pytest.raises(TypeError, match="counts is sparse or integer"):
        optzero.build([("counts", torch.ones(2, dtype=torch.int64))], preset="adam")


def test_step_hooks_run():
    ours, _, optimizer, _ = pair()
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(ours[0].detach().clone()))
    optimizer.register_step_post_hook(lambda *_: seen.append(ours[0].detach().clone()))
    step(optimizer)
    assert not torch.equal(*seen)


class Language(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.tokens = nn.Embedding(10, 4)
        self.mix = nn.Linear(4, 4)
        self.out = nn.Linear(4, 10, bias=False)
        if tied:
            self.out.weight = self.tokens.weight


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("bare", [False, True])
def test_only_the_hidden_matrix_is_hidden(tied, bare, recwarn):
    model = Language(tied)
    rules = [{"match": {"role": "hidden"}, "lr": 0.5}]
    optimizer = optzero.build(model.parameters() if bare else model, preset="adam", groups=rules)
    assert list(map(id, optimizer.param_groups[1]["params"])) == [id(model.mix.weight)]
    assert not recwarn


def test_explain_tells_routes_closures_fusion_and_bytes():
    split = n.Split(match={"role": "hidden"}, then=n.Adam(), otherwise=[n.LBFGS(), n.StrongWolfe()])
    text = optzero.Modular(Language(False), split, lr=0.1).explain()
    assert "then: mix.weight (4, 4)\n      Adam(beta1=0.9, beta2=0.999, eps=1e-08" in text
    assert "needs a closure" in text and "fused stage 1" in text
    adam = optzero.build(nn.Linear(10, 10), preset="adam").explain()
    assert f"state: {110 * 2 * 4 + 2 * 4} bytes" in adam


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_restarts_like_its_original_when_a_parameter_thaws(duplicate):
    params, _ = twins()
    params[1].requires_grad_(False)
    optimizer = optzero.build(params, preset="lbfgs")

    def advance(params, optimizer):
        for _ in range(3):
            optimizer.step(lambda: sum((param**4).sum() for param in params))

    advance(params, optimizer)
    runs = (params, optimizer), duplicate((params, optimizer))
    for run in runs:
        run[0][1].requires_grad_(True)
        with pytest.warns(optzero.ChainWarning, match="restarts"):
            advance(*run)
    agree(runs[0][0], runs[1][0], 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_keeps_an_infinite_entry_and_forgets_a_nan(dtype):
    param = torch.tensor([1, -torch.inf], dtype=dtype, requires_grad=True)
    optimizer = optzero.build([param], chain=[], lr=0.25)
    param.grad = torch.tensor([torch.nan, 0], dtype=dtype)
    optimizer.step()
    param.data[0], param.grad[0] = 1, 1
    optimizer.step()
    assert param.tolist() == [0.75, -torch.inf]


def test_two_parameters_on_the_same_memory_are_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight .* same memory"):
        optzero.build(model, preset="sgd")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_small_tensors_of_any_layout_each_get_their_own_gradient(dtype):
    shapes = [(2, 3, 2, 2), (3,), (), (0, 4), (2, 4), (5, 3, 2, 2), (1,), (3, 0)] * 5
    params = [torch.zeros(shape, dtype=dtype) for shape in shapes]
    params = [p.to(memory_format=torch.channels_last) if p.ndim == 4 else p for p in params]
    optimizer = optzero.build([p.requires_grad_() for p in params], preset="sgd", lr=1)
    generator = torch.Generator().manual_seed(0)
    for param in params:
        param.grad = torch.empty_like(param).random_(-50, 50, generator=generator)
    optimizer.step()
    optimizer.step()
    torch.testing.assert_close(params, [-2 * param.grad for param in params], rtol=0, atol=0)
