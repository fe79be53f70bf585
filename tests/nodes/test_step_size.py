import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from optzero import ChainWarning, ConfigError, Spec
from optzero import nodes as n
from tests.nodes.streams import G, built, close, outputs, path, scalars


def factors(node, steps):
    return scalars(node, [1] * steps)


def scheduled(kind, steps, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, found = kind(optimizer, **settings), []
    for _ in range(steps):
        found += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return found


def test_step_size_is_a_factor_besides_lr():
    close(-np.diff(path(built(chain=[n.StepSize(3)], lr=0.1)), axis=0), 0.3 * G)


def test_warmup():
    close(outputs(n.Warmup(4))[:5], G[:5] * [[0.25], [0.5], [0.75], [1], [1]])


def test_schedules_are_torchs():
    cosine = scheduled(lr_scheduler.CosineAnnealingLR, 11, T_max=10, eta_min=0.1)
    close(factors(n.Schedule(10, final=0.1), 13), [*cosine, 0.1, 0.1])
    linear = scheduled(lr_scheduler.LinearLR, 13, start_factor=1, end_factor=0.1, total_iters=10)
    close(factors(n.Schedule(10, kind="linear", final=0.1), 13), linear)


def test_the_fall_begins_after_the_warmup():
    close(factors(n.Schedule(5, warmup_steps=2), 7), [0.5, 1, 1, 0.75, 0.25, 0, 0])


def test_warmup_stable_decay():
    node = n.Schedule(10, kind="wsd", warmup_steps=2, decay_share=0.5)
    close(factors(node, 12), [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0])
    close(factors(n.Schedule(10, kind="wsd"), 11), [1] * 9 + [0.5, 0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"warmup_steps": 10}, "leaves none of total_steps"), ({"decay_share": 0.5}, "Set kind: wsd")],
)
def test_settings_that_cannot_act_are_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        n.Schedule(10, **fields)


@pytest.mark.parametrize("name", ["StepSize", "Warmup", "Schedule"])
def test_a_factor_that_adam_would_undo_draws_a_warning(name):
    with pytest.warns(ChainWarning, match=f"undoes {name}"):
        Spec(chain=[{name: 10}, "Adam"], lr=0.1)
