"""Large temporaries come from NumPy's allocator, and act as torch's own do."""

import pytest
import torch
from torch import nn

import optzero
from optzero.linalg import memory


def test_blanks_are_aligned_and_apart_and_keep_their_layouts(monkeypatch):
    monkeypatch.setattr(memory, "_LARGE", 1)
    likes = [torch.ones(3), torch.ones(()).double(), torch.ones(0, 2), torch.ones(5, 7).T]
    likes += [torch.ones(2, 3).bfloat16(), torch.ones(2, dtype=torch.complex64)]
    blanks = memory.all_empty_like(likes)
    for index, blank in enumerate(blanks):
        blank.fill_(index)
    for index, (blank, like) in enumerate(zip(blanks, likes, strict=True)):
        torch.testing.assert_close(blank, like * index, check_stride=True)
        assert blank.data_ptr() % 64 == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("preset", ["sam", "sophia", "lbfgs"])
def test_steps_do_not_depend_on_the_allocator(preset, dtype, monkeypatch):
    def trained():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)
        data, optimizer = torch.randn(8, 3, dtype=dtype), optzero.build(model, preset=preset)

        def closure():
            model.zero_grad(set_to_none=False)
            loss = model(data).float().square().mean()
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return list(model.parameters())

    expected = trained()
    monkeypatch.setattr(memory, "_LARGE", 1)
    torch.testing.assert_close(trained(), expected, rtol=0, atol=0)
