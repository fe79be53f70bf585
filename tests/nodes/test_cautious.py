import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine

from optzero import ConfigError
from optzero import nodes as n
from tests.nodes.streams import SHIFT, G, U, built, close, ema, outputs, path, scalars

KEPT = U * G > 0
SHARE = KEPT.mean(1, keepdims=True)


@pytest.mark.parametrize(("mode", "instead"), [("zero", 0), ("grad", G), ("backtrack", -U)])
def test_modes(mode, instead):
    close(outputs(SHIFT, n.Cautious(mode=mode)), np.where(KEPT, U, instead))


def test_normalizing_divides_by_the_global_share():
    close(outputs(SHIFT, n.Cautious(normalize=True)), U * KEPT / SHARE)
    close(outputs(SHIFT, n.Cautious(normalize=True, eps=2)), U * KEPT / 2)
    close(outputs("Negate", n.Cautious(normalize=True)), 0 * G)


def test_normalizing_needs_mode_zero():
    with pytest.raises(ConfigError, match="Set mode: zero, or normalize: false"):
        n.Cautious(mode="grad", normalize=True)


def test_the_mask_itself():
    close(outputs(SHIFT, n.UpdateGradientSignConsistency()), KEPT)
    close(outputs(SHIFT, n.UpdateGradientSignConsistency(normalize=True)), KEPT / SHARE)
    close(scalars(n.UpdateGradientSignConsistency(), [1e-30, 0], torch.float32), [1, 0])


def test_between_two_chains():
    main, compare = ema(G, 0.9), ema(G, 0.5)
    node = n.IntermoduleCautious(main=n.EMA(0.9), compare=n.EMA(0.5), mode="grad")
    close(outputs(node), np.where(main * compare > 0, main, compare))


def scaled(main, compare):
    return [u * (1 - cosine(u, other)) for u, other in zip(main, compare, strict=True)]


def test_cosine_scaling():
    close(outputs(SHIFT, n.ScaleByGradCosineSimilarity()), scaled(U, G))
    close(outputs("Negate", n.ScaleByGradCosineSimilarity()), G)
    node = n.ScaleModulesByCosineSimilarity(main=n.EMA(0.9), compare=n.EMA(0.5))
    close(outputs(node), scaled(ema(G, 0.9), ema(G, 0.5)))


def test_cautious_adamw_masks_torchs_step_and_not_the_decay():
    adam = -np.diff(path(lambda p: torch.optim.Adam(p, lr=1e-3)), axis=0)
    kept = adam * G > 0
    found = path(built(preset="cautious_adamw"))
    close(found[1:], found[:-1] * (1 - 1e-3 * 0.01) - adam * kept / kept.mean(1, keepdims=True))
