"""One override makes an unedited app fine-tune a pretrained language model with Muon."""

import shutil

import pytest
import torch

from tests.hosts.apps.regression import compose, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::optzero.ChainWarning")]


@pytest.mark.parametrize(
    ("host", "checkpoint"),
    [("lightning", "out/epoch=0.ckpt"), ("transformers", "out/checkpoint-1")],
)
def test_hidden_matrices_get_muon_at_the_hosts_rate_and_resume_exactly(host, checkpoint):
    from tests.hosts.apps import language

    run = getattr(language, f"with_{host}")
    overrides = ["+optzero/keep@model.optimizer=muon", "training.lr=2e-4"]
    cfg = compose("language", *overrides)
    before = language.pretrained(cfg.name)
    model, optimizer = run(cfg)

    assert {group["lr"] for group in optimizer.param_groups} == {2e-4}
    routed = {p for p, own in optimizer.state.items() if any("NAG" in key for key in own)}
    assert routed == {p for p in model.transformer.h.parameters() if p.ndim == 2}
    assert len(routed) == 8
    batch = torch.utils.data.default_collate(language.examples(cfg.name))
    assert model(**batch).loss < before(**batch).loss
    resumed, _ = run(compose("language", *overrides, f"resume='{checkpoint}'"))
    assert torch.equal(weights(resumed), weights(model))
    shutil.rmtree("out")  # Over a gigabyte, which pytest would keep.
