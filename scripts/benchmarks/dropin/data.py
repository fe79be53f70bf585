"""The tasks' examples. Each set has many more than a run sees, so that no run overfits."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor


class Data(NamedTuple):
    """Training examples, and those held out for validation, one in each row."""

    inputs: Tensor
    targets: Tensor
    held_inputs: Tensor
    held_targets: Tensor


def windows(tokens: Tensor, labels: Tensor, context: int, held: int) -> Data:
    """Every window of the first nine tenths of a text, and `held` from the rest."""
    inputs, targets = tokens.unfold(0, context, 1), labels.unfold(0, context, 1)
    end = len(inputs) * 9 // 10
    rows = torch.linspace(end + context, len(inputs) - 1, held).long()
    return Data(inputs[:end], targets[:end], inputs[rows], targets[rows])


@cache
def characters(path: str, context: int, held: int) -> Data:
    """The next character at each place of a window."""
    codes = torch.tensor(list(Path(path).read_bytes())).unique(return_inverse=True)[1]
    return windows(codes[:-1], codes[1:], context, held)


def last_character(path: str, context: int, held: int) -> Data:
    """The character that follows a window."""
    data = characters(path, context, held)
    return data._replace(targets=data.targets[:, -1], held_targets=data.held_targets[:, -1])


@cache
def regression(features: int, outputs: int, noise: float, held: int) -> Data:
    """The outputs of a random network, with noise."""
    draws = torch.Generator().manual_seed(0)
    inputs, values = _teacher(features, outputs, draws)
    return _split(inputs, values + noise * torch.randn(values.shape, generator=draws), held)


@cache
def classes(features: int, count: int, sharpness: float, held: int) -> Data:
    """Labels drawn from the probabilities that a random network gives."""
    draws = torch.Generator().manual_seed(1)
    inputs, values = _teacher(features, count, draws)
    labels = torch.multinomial((sharpness * values).softmax(1), 1, generator=draws)
    return _split(inputs, labels[:, 0], held)


@cache
def digits(size: int, noise: float, held: int) -> Data:
    """The 8x8 digits of scikit-learn, each at a random place of a larger, noisy image."""
    from sklearn.datasets import load_digits

    draws, count, known = torch.Generator().manual_seed(0), 1 << 17, load_digits()
    chosen = torch.randint(len(known.target), (count,), generator=draws)
    top, left = torch.randint(size - 7, (2, count, 1, 1), generator=draws)
    images, span = noise * torch.randn(count, size, size, generator=draws), torch.arange(8)
    place = torch.arange(count)[:, None, None], top + span[:, None], left + span
    images[place] += torch.tensor(known.images).float()[chosen] / 16
    return _split(images[:, None], torch.tensor(known.target)[chosen], held)


@cache
def photograph(held: int) -> Data:
    """The colour of a sample photograph of scikit-learn at each place, both within ±1."""
    from sklearn.datasets import load_sample_image

    colours = torch.tensor(load_sample_image("flower.jpg")[60:380, 160:480].copy()) / 127.5 - 1
    places = torch.cartesian_prod(*(torch.linspace(-1, 1, n) for n in colours.shape[:2]))
    order = torch.randperm(len(places), generator=torch.Generator().manual_seed(0))
    return _split(places[order], colours.flatten(0, 1)[order], held)


def _teacher(features: int, outputs: int, draws: torch.Generator) -> tuple[Tensor, Tensor]:
    """Correlated inputs, and the standardised outputs of a random network with two tanh layers."""

    def mixed(rows: Tensor, width: int) -> Tensor:
        return rows @ torch.randn(rows.shape[1], width, generator=draws) / rows.shape[1] ** 0.5

    inputs = mixed(torch.randn(1 << 17, features, generator=draws), features)
    values = mixed(mixed(mixed(inputs, 64).tanh(), 64).mul(1.5).tanh(), outputs)
    return inputs, (values - values.mean(0)) / values.std(0)


def _split(inputs: Tensor, targets: Tensor, held: int) -> Data:
    return Data(inputs[held:], targets[held:], inputs[:held], targets[:held])
