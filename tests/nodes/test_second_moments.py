import numpy as np
import pytest
import torch

from optzero import nodes as n
from tests.nodes.streams import G, T, built, close, ema, outputs, path, scalars

BETA = 0.8
WEIGHT = 1 - BETA**T


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("pow", [2, 3])
class TestClosedForms:
    @pytest.fixture(autouse=True)
    def _settings(self, amsgrad, pow):
        self.fields = {"amsgrad": amsgrad, "pow": pow}
        self.peak = np.maximum.accumulate if amsgrad else np.asarray
        self.moment = ema(abs(G) ** pow, BETA)

    def of(self, kind, **fields):
        return outputs(kind(BETA, **self.fields, **fields))

    def test_plain(self, pow):
        expected = self.peak(self.moment)
        close(self.of(n.EMASquared), expected)
        close(self.of(n.SqrtEMASquared) ** pow, expected)
        close(self.of(n.SqrtEMASquared, debiased=True) ** pow, expected / WEIGHT)

    def test_nesterov(self, pow):
        expected = self.peak(BETA * self.moment + (1 - BETA) * abs(G) ** pow)
        close(self.of(n.NesterovEMASquared), expected)
        close(self.of(n.SqrtNesterovEMASquared) ** pow, expected)
        debiased = self.of(n.SqrtNesterovEMASquared, debiased=True)
        close(debiased**pow, expected / (1 - BETA ** (T + 1)))

    def test_centered(self, pow):
        expected = self.peak(self.moment - abs(ema(G, BETA)) ** pow)
        close(self.of(n.CenteredEMASquared), expected)
        close(self.of(n.CenteredSqrtEMASquared) ** pow, expected)
        debiased = self.peak(self.moment / WEIGHT - abs(ema(G, BETA) / WEIGHT) ** pow)
        close(self.of(n.CenteredSqrtEMASquared, debiased=True) ** pow, debiased)

    def test_precentered(self, pow):
        node = n.PrecenteredEMASquared(beta1=0.7, beta2=BETA, min_step=3, **self.fields)
        close(outputs(node), self.peak(ema(abs(G - (T >= 3) * ema(G, 0.7)) ** pow, BETA)))


@pytest.mark.parametrize("pow", [0.5, 1, 2, 3])
@pytest.mark.parametrize("kind", [n.CenteredEMASquared, n.CenteredSqrtEMASquared])
def test_centered_moments_are_never_negative(kind, pow):
    assert np.all(scalars(kind(0.3, pow=pow), [-0.7] * 50, torch.float32) >= 0)


def test_constant_inputs():
    ones = [1] * 60
    close(scalars(n.PrecenteredEMASquared(beta1=0.5, beta2=0.5), ones)[-1], 0)
    close(scalars(n.NesterovEMASquared(0.5), ones)[-1], 1)
    close(scalars(n.SqrtNesterovEMASquared(0.9, debiased=True), ones), ones)


@pytest.mark.parametrize(
    ("node", "factor"),
    [
        (n.Debias(alpha=3), 3),
        (n.Debias(beta1=BETA), 1 / WEIGHT),
        (n.Debias(beta1=0.5, beta2=BETA, alpha=2, pow=3), 2 * np.cbrt(WEIGHT) / (1 - 0.5**T)),
        (n.Debias2(BETA, pow=3), 1 / np.cbrt(WEIGHT)),
    ],
)
def test_debiasing(node, factor):
    close(outputs(node), G * factor)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-8])
def test_adam_assembled_from_parts(amsgrad, scale):
    root = n.SqrtEMASquared(BETA, debiased=True, amsgrad=amsgrad)
    parts = n.Div([n.EMA(0.9, debiased=True), [root, n.Add(1e-8)]])
    found = path(built(chain=[parts], lr=0.1), G * scale)
    close(found, path(built(chain=[n.Adam(beta2=BETA, amsgrad=amsgrad)], lr=0.1), G * scale))
    close(found, path(lambda p: torch.optim.Adam(p, 0.1, (0.9, BETA), amsgrad=amsgrad), G * scale))
