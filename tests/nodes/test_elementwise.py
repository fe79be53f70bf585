import numpy as np
import pytest
import torch

import optzero
from optzero import nodes as n
from optzero.core.functions import ELEMENTWISE
from tests.nodes.pinned import SHAPES, G, P, close, each_tensor, norm, on_vector, steps


def spread(rows):
    low, high = rows.min(-1, keepdims=True), rows.max(-1, keepdims=True)
    return (rows - low) / np.where(high > low, high - low, 1)


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        (["Abs"], abs(G)),
        (["Sign"], np.sign(G)),
        (["Exp"], np.exp(G)),
        (["Abs", "Sqrt"], abs(G) ** 0.5),
        (["Negate"], -G),
        (["Reciprocal"], 1 / G),
        ([{"Reciprocal": 5}], 1 / (G + 5)),
        ([{"Rescale": {"min": -1, "max": 3}}], 4 * spread(G) - 1),
        ([{"Rescale": {"min": 2, "max": 3, "tensorwise": True}}], each_tensor(spread, G) + 2),
        ([{"CustomUnaryOperation": "torch.tanh"}], np.tanh(G)),
        ([{"UnaryLambda": "sin"}], np.sin(G)),
        (
            [n.UnaryLambda(lambda us: [u * i for i, u in enumerate(us)])],
            G * ([0] * 6 + [1] * 4 + [2]),
        ),
        (
            [n.UnaryParameterwiseLambda(lambda u: u / u.norm())],
            each_tensor(lambda g: g / norm(g), G),
        ),
        (["Abs", "Identity", "NoOp", "Clone", "Update"], abs(G)),
        (["Abs", "Grad"], G),
        (["Abs", "UpdateToNone"], G),
        (["Params"], P),
        (["Zeros"], 0),
        (["Ones"], 1),
        ([{"Fill": -0.3}], -0.3),
    ],
)
def test_value(chain, expected):
    close(steps(*chain), expected)


def test_nan_to_num():
    grads = np.array([[np.nan, np.inf, -np.inf, 4]])
    close(on_vector("NanToNum", grads=grads), np.nan_to_num(grads))
    close(on_vector(n.NanToNum(nan=1, posinf=2, neginf=3), grads=grads), [[1, 2, 3, 4]])


def test_rescale_maps_a_narrow_range_exactly_and_an_empty_one_to_min():
    grads = [[-1e-12, 0, 1e-12], [5, 5, 5], [0, 0, 0]]
    found = on_vector(n.Rescale(min=1, max=3), grads=grads)
    close(found, [[1, 2, 3], [1, 1, 1], [1, 1, 1]])


def test_every_named_operation_is_the_tensor_method():
    grads = [[0.3, 0.9, 1.7, -2.2]]
    for name in ELEMENTWISE:
        expected = getattr(torch.tensor(grads, dtype=torch.float64), name)()
        close(on_vector({"CustomUnaryOperation": name}, grads=grads), expected.numpy())


def test_unary_lambda_sees_the_shapes():
    seen = []
    steps(n.UnaryLambda(lambda us: seen.append([u.shape for u in us]) or us), grads=G[:1])
    assert seen == [SHAPES]


@pytest.mark.parametrize(
    "node",
    [
        n.UnaryLambda(lambda us: [u.mul_(2) for u in us]),
        n.UnaryParameterwiseLambda(lambda u: u.mul_(2)),
    ],
)
def test_a_function_that_works_in_place_leaves_the_gradient_alone(node):
    close(steps(node, {"Add": "Grad"}), 3 * G)


@pytest.mark.parametrize(
    "node",
    [
        n.UnaryLambda(lambda us: us[::-1]),
        n.UnaryLambda(lambda us: None),
        n.UnaryParameterwiseLambda(torch.sum),
    ],
)
def test_a_function_must_keep_the_shapes(node):
    with pytest.raises(TypeError, match=f"{type(node).__name__} must return"):
        steps(node)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"CustomUnaryOperation": "abs_"}, "Did you mean abs"),
        ({"CustomUnaryOperation": "backward"}, "not one of the pure elementwise"),
        ({"UnaryLambda": "os.system"}, "not a registered function"),
        ({"Rescale": {"min": 1, "max": 0}}, "below min"),
        ({"Uniform": {"low": 1, "high": 0}}, "below low"),
    ],
)
def test_refusal(entry, message):
    with pytest.raises(optzero.ConfigError, match=message):
        steps(entry)


@pytest.mark.parametrize(
    ("entry", "law", "arguments"),
    [
        ("Randn", "norm", ()),
        ({"Uniform": {"low": 2, "high": 5}}, "uniform", (2, 3)),
        ({"RandomSample": 3}, "norm", (0, 3)),
        ({"RandomSample": {"eps": 2, "distribution": "uniform"}}, "uniform", (-2, 4)),
    ],
)
def test_noise_has_its_distribution_and_is_fresh_at_each_step(entry, law, arguments):
    stats = pytest.importorskip("scipy.stats")
    first, second = on_vector(entry, grads=np.ones((2, 4000)))
    assert stats.kstest(first, getattr(stats, law)(*arguments).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


def test_noise_of_a_fixed_size():
    close(abs(steps(n.RandomSample(2, distribution="rademacher"))), 2)
    close(each_tensor(norm, steps(n.RandomSample(2, distribution="sphere"))), 2)


@pytest.mark.parametrize(
    ("chain", "step", "calls"),
    [
        (["GradToNone"], 2, 2),
        (["Exp", "GradToNone"], np.e, 1),
        (["Exp", "GradToNone", {"Sum": [[], "Grad", "Grad"]}], np.e + 4, 2),
    ],
)
def test_a_dropped_gradient_is_evaluated_again_only_if_asked_for(chain, step, calls):
    param = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer, slopes = optzero.build([param], chain=chain, lr=1), iter([1, 2, 3])
    optimizer.step(lambda: param * next(slopes))
    assert (-param.item(), optimizer.evaluations) == (pytest.approx(step), calls)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("Rescale", "min", "max"), ("Uniform", "low", "high")]
)
def test_the_ends_of_a_range_are_in_order(name, low, high):
    optzero.Spec(chain=[{name: {low: 1, high: 1}}], lr=1)
    with pytest.raises(optzero.ConfigError, match=f"1 is below {low}, 2. Swap them"):
        optzero.Spec(chain=[{name: {low: 2, high: 1}}], lr=1)
