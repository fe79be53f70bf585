import math

import pytest
import torch
from scipy.optimize import rosen
from sklearn.datasets import load_digits

from optzero.lab.tasks import functions, pinn
from optzero.lab.tasks.digits import Digits
from optzero.lab.tasks.text import Text

SMALL = {"width": 8, "heads": 2, "context": 8}


def autograd_laplacian(function, points):
    def at(point):
        return torch.autograd.functional.hessian(lambda p: function(p[None])[0], point).trace()

    return torch.stack([at(point) for point in points])


@pytest.mark.parametrize("hidden_layers", [1, 2, 3])
def test_pinn_laplacian_agrees_with_autograd(hidden_layers):
    torch.manual_seed(0)
    task = pinn.Poisson(hidden_layers=hidden_layers, points=8)
    expected = autograd_laplacian(task.field, task.inside)
    torch.testing.assert_close(task.laplacian(task.inside), expected, rtol=1e-10, atol=1e-13)


def test_pinn_known_solution_has_no_residual_and_no_error():
    task = pinn.Poisson(points=8)
    assert task.evaluate()["error"] > 0.5
    task.field = lambda p: torch.sin(math.pi * p[:, 0]) * torch.sin(2 * math.pi * p[:, 1])
    task.laplacian = lambda points: autograd_laplacian(task.field, points)
    found = task.evaluate()
    assert found["loss"] < 1e-28
    assert found["error"] < 1e-14


def test_pinn_is_small_and_float64():
    parameters = list(pinn.Poisson().parameters())
    assert sum(p.numel() for p in parameters) == (2 + 1) * 20 + (20 + 1) * 20 + 20 + 1
    assert {p.dtype for p in parameters} == {torch.float64}


@pytest.mark.parametrize(
    ("function", "published"),
    [(functions.Rosenbrock, 24.2), (functions.Beale, 14.203125), (functions.Powell, 215)],
)
def test_functions_at_their_start_and_their_minimum(function, published):
    task = function().requires_grad_(False)
    assert float(task.evaluate()["loss"]) == pytest.approx(published, rel=1e-14)
    task.x.copy_(task.minimum)
    assert task.evaluate() == {"loss": 0, "distance": 0}


def test_rosenbrock_is_scipys_in_each_pair():
    task = functions.Rosenbrock(dimensions=4).requires_grad_(False)
    task.x.copy_(torch.tensor([0.5, -1, 2, 3]))
    assert float(task.evaluate()["loss"]) == pytest.approx(rosen([0.5, -1]) + rosen([2.0, 3]))


def test_rastrigin_is_its_usual_formula():
    task = functions.Rastrigin(dimensions=3).requires_grad_(False)
    expected = 30 + sum(x**2 - 10 * math.cos(2 * math.pi * x) for x in task.x.tolist())
    assert float(task.evaluate()["loss"]) == pytest.approx(expected)


def test_digits_holds_out_the_same_fifth_whatever_the_seed():
    torch.manual_seed(1)
    task = Digits()
    torch.manual_seed(2)
    assert torch.equal(task.held_pixels, Digits().held_pixels)
    kept, held = ({tuple(row) for row in x.tolist()} for x in (task.pixels, task.held_pixels))
    assert len(held) == 359
    assert not kept & held
    assert kept | held == {tuple(row / 8 - 1) for row in load_digits().data}


def test_text_model_cannot_see_ahead():
    task = Text(**SMALL)
    tokens = task.batch(0)[0][:, :-1]
    changed = tokens.clone()
    changed[:, 5] = (changed[:, 5] + 1) % task.head.out_features
    before, after = task.predict(tokens), task.predict(changed)
    assert torch.equal(before[:, :5], after[:, :5])
    assert not torch.allclose(before[:, 6:], after[:, 6:])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_holds_out_the_last_tenth_of_any_file(tmp_path, encoding):
    (tmp_path / "book.txt").write_bytes(("aé\r\n" * 300 + "😀" * 100).encode(encoding))
    task = Text(path=str(tmp_path / "book.txt"), **SMALL).requires_grad_(False)
    assert task.tokens.tolist() == [1, 2, 0] * 300
    assert task.held_windows.unique().tolist() == [3]
    task.head.weight.zero_()
    assert task.evaluate()["loss"] == pytest.approx(math.log(4))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"caf\xe9 " * 100, "task.encoding=latin-1"), (b"", "has 0 characters"), (None, "task.path")],
)
def test_text_says_what_is_wrong_with_a_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Text(path=str(tmp_path / "book.txt"), **SMALL)
