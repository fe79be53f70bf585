"""However tensors are launched, and whichever gradients are missing, the result is the same."""

import gc
import random

import pytest
import torch

import optzero
from optzero.core.kinds import Pointwise
from optzero.engine.fused import blocks

SHAPES = [(6, 4), (4,), (3, 4), (), (0, 2), (7,), (5, 4), (1,), (2, 3, 2)]
POINTWISE = [
    node
    for name, node in optzero.registry.items()
    if issubclass(node, Pointwise) and name == node.__name__
]


def trained(make, steps=8, missing=0.3):
    torch.manual_seed(0)
    params = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in SHAPES]
    optimizer, chance = make(params), random.Random(0)
    for _ in range(steps):
        used = [param for param in params if chance.random() >= missing]

        def closure(used=used):
            optimizer.zero_grad()
            loss = sum((param - 1).square().sum() + param.sin().sum() for param in used)
            loss.backward()
            return loss.detach() / 100  # Some nodes multiply by it.

        optimizer.step(closure)
    return torch.cat([param.detach().flatten() for param in params])


def built(config, **options):
    return lambda params: optzero.build(params, config, **options)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RAdam", "Adamax", "Rprop"])
def test_changing_gradients_give_torchs_result(name):
    ours = trained(built({"preset": name.lower()}), steps=30)
    torch.testing.assert_close(ours, trained(getattr(torch.optim, name), steps=30))


@pytest.mark.parametrize("node", POINTWISE, ids=lambda node: node.__name__)
def test_a_bucket_with_gaps_gives_what_each_tensor_does_alone(node, monkeypatch):
    together = trained(built(node.example))
    monkeypatch.setattr(blocks, "CPU", blocks.Sizes(0, 0, 100))
    torch.testing.assert_close(together, trained(built(node.example)), rtol=1e-9, atol=1e-9)


def test_a_node_may_use_a_coefficient_as_a_python_number():
    class Halves(Pointwise):
        def coefficients(self, state):
            return {"count": state.step}

        def apply(self, update, state):
            return update / 2 if state.count % 2 else update

    class Plain(torch.optim.SGD):
        def step(self, closure):
            closure()
            for param in self.param_groups[0]["params"]:
                if param.grad is not None:
                    count = self.state[param]["count"] = self.state[param].get("count", 0) + 1
                    param.data -= 0.1 * param.grad / (2 if count % 2 else 1)

    torch.testing.assert_close(trained(built({"chain": [Halves()], "lr": 0.1})), trained(Plain))


def test_missing_gradients_move_no_state():
    params = [torch.ones(3, requires_grad=True) for _ in range(4)]
    optimizer = optzero.build(params, preset="adamw")
    addresses = set()
    for idle in params:
        for param in params:
            param.grad = None if param is idle else torch.ones(3)
        optimizer.step()
        addresses.add(optimizer.state[params[0]]["0.Adam.mean"].data_ptr())
    assert len(addresses) == 1


def test_a_long_chain_takes_its_steps_in_calls_that_grow_linearly(monkeypatch):
    node, calls = optzero.nodes.ClipNorm, []
    apply = node.apply
    monkeypatch.setattr(node, "apply", lambda *args: calls.append(0) or apply(*args))

    def counted(length):
        param = torch.zeros(4, dtype=torch.float64, requires_grad=True)
        param.grad = torch.tensor([3.0, 0, 0, 4]).double()
        optimizer = optzero.build(
            [param], chain=[node(2 - i / length) for i in range(length)], lr=1
        )
        calls.clear()
        optimizer.step()
        torch.testing.assert_close(param, -param.grad / 5 * (1 + 1 / length), rtol=1e-6, atol=0)
        return len(calls)

    assert counted(200) < 12 * counted(20)


def test_a_step_follows_counts_and_weights_that_the_host_has_written():
    def edited(make, key):
        torch.manual_seed(0)
        params = [torch.randn(3, requires_grad=True) for _ in range(4)]
        optimizer = make(params)
        for step in range(5):
            for param in params:
                param.grad = torch.randn(3)
            optimizer.step()
            if step == 1:
                optimizer.state[params[2]][key].data.fill_(50)
                params[1].data.mul_(3)
        return params

    ours = edited(built({"preset": "adamw"}), "0.Adam.step")
    torch.testing.assert_close(ours, edited(torch.optim.AdamW, "step"))


@pytest.mark.parametrize("config", [{"preset": "lamb"}, {"preset": "adamw_8bit"}], ids=str)
def test_buckets_keep_nothing_for_each_entry_but_the_state(config, monkeypatch):
    def live_bytes():
        tensors = (thing for thing in gc.get_objects() if type(thing) is torch.Tensor)
        storages = (own.untyped_storage() for own in tensors if own.layout is torch.strided)
        return sum({own._cdata: own.nbytes() for own in storages}.values())

    monkeypatch.setattr(blocks, "CPU", blocks.Sizes(2**12, 2**13, 2**13))
    params = [torch.nn.Parameter(torch.ones(64, 64)) for _ in range(64)]
    for param in params:
        param.grad = torch.ones(64, 64)
    optimizer = optzero.build(params, config)
    gc.collect()
    before = live_bytes()
    optimizer.step()
    assert live_bytes() - before < 64**3 / 2
