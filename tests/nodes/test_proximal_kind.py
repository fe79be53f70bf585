"""The kind `Proximal`: where its nodes run, and what their state holds."""

import pytest
import torch
from pydantic import Field

import optzero
from optzero.authoring import Beta, Proximal, Trait, zeros
from optzero.testing import check_node

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


class Average(Proximal):
    beta: Beta = Field(0.5, description="Decay of the average.")
    elementwise = True
    traits = Trait.MODES | Trait.OBSERVES
    slots = {"lead": zeros}

    def apply(self, param, state):
        state.lead.add_(param - state.param).mul_(self.beta)
        return param

    def to_evaluation(self, state):
        return state.lead


class ShapedAverage(Average):
    elementwise = False


class Centre(Proximal):
    elementwise = True

    def apply(self, param, state):
        return param - state.average(param)


def train(chain, dtype=torch.float64, steps=5, monitor=False, **config):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4), (5,), (130, 130)]
    params = [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]
    optimizer = optzero.build(params, chain=chain, **{"lr": 0.1} | config)
    optimizer.monitor(monitor)
    points = [flat(params)]
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(dtype)
        optimizer.step()
        points.append(flat(params))
    return optimizer, params, torch.stack(points)


def flat(params):
    return torch.cat([param.detach().double().flatten() for param in params])


def routed(node):
    return {"Split": {"match": {"min_ndim": 1}, "then": [node]}}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("node", [Average(), ShapedAverage(), routed(Average())])
def test_an_observer_changes_no_bit_and_eval_gives_its_weights(node, dtype):
    optimizer, params, points = train(["Adam", node], dtype)
    assert torch.equal(points, train(["Adam"], dtype)[2])
    average = points[0]
    for point in points[1:]:
        average = (average + point) / 2
    optimizer.eval()
    torch.testing.assert_close(flat(params), average, rtol=0, atol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("node", [Centre(), routed(Centre())])
def test_a_measure_covers_the_new_values_of_all_parameters(node, dtype):
    points = train([{"Add": 3.0}, node], dtype)[2]
    assert points[1:].mean(1).abs().max() < (1e-15 if dtype is torch.float64 else 1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("way", ["fused", "routed", "monitored"])
def test_a_box_holds_exactly_and_is_reached(way, dtype):
    box = {"Box": {"lower": -0.3, "upper": 0.1}}
    chain = ["Adam", routed(box) if way == "routed" else box]
    points = train(chain, dtype, monitor=way == "monitored")[2][1:]
    gap = torch.finfo(dtype).eps
    assert -0.3 <= points.min() <= -0.3 * (1 - gap) and 0.1 * (1 - gap) <= points.max() <= 0.1
    expected = train(["Adam", box], steps=1)[2][1]
    torch.testing.assert_close(points[0], expected, rtol=0, atol=max(gap, 1e-6))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_gives_the_zeros_and_bounds_of_the_eager_path(dtype):
    chain = [{"L1Prox": 0.5}, {"Box": {"upper": 0.1}}]
    eager, compiled = (train(chain, dtype, compile=flag)[2][1:] for flag in (False, True))
    assert compiled.max() <= 0.1 and compiled.max() == eager.max()
    assert (compiled == 0).sum().item() == pytest.approx((eager == 0).sum().item(), rel=1e-3)
    torch.testing.assert_close(compiled, eager, rtol=0, atol=8 * torch.finfo(dtype).eps)


def test_a_search_refuses_a_constraint_that_has_state():
    class Leash(Average):
        traits = Trait.NONE

    with pytest.raises(optzero.ConfigError, match="FISTA cannot honour Leash, which has state"):
        optzero.Spec(chain=["FISTA", Leash()])


def test_lr_goes_ahead_of_a_box_in_the_same_fused_stage():
    lines = train(["Adam", {"Box": {"lower": 0}}], steps=0)[0].explain().splitlines()[1:4]
    assert [line.split()[0][:2] for line in lines] == ["Ad", "LR", "Bo"]
    assert all("fused stage 1" in line for line in lines)


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (["Box", "Adam"], "Move Adam ahead of it"),
        ([{"Lookahead": ["Adam", "Box"]}], "the end of the chain that holds Lookahead"),
        ([{"Mul": [["Box"]]}], "which Mul does not have"),
        ([{"Box": {"lower": 1, "upper": 0}}], "no number lies between"),
    ],
)
def test_a_misplaced_node_is_refused(chain, message):
    with pytest.raises(optzero.ConfigError, match=message):
        optzero.Spec(chain=chain, lr=0.1)


@pytest.mark.parametrize("node", [Average, ShapedAverage])
def test_a_stateful_node_keeps_the_contract(node):
    check_node(node, {"lr": 0.01, "chain": ["Adam", node()]})
