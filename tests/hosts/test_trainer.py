"""Chains under the Trainer of transformers."""

from functools import partial

import pytest
import torch

import optzero
from tests.hosts.apps.regression import assert_same, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::optzero.ChainWarning"),
    pytest.mark.usefixtures("fresh_accelerate"),
]

ADAMW = optzero.Spec(preset="adamw")
FREE = optzero.Spec(preset="schedule_free_adamw")
COSINE = {"total_steps": "auto", "schedules": {"lr": {"decay": "cosine"}}}
ROWS = torch.randint(12, (24, 6), generator=torch.Generator().manual_seed(0))


def gpt():
    """A tiny GPT-2, whose head is tied to its embedding."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
    model.accepts_loss_kwargs = False  # So that the Trainer leaves the loss a plain mean.
    return model.double()


def trained(make=None, resume=None, by_class=None, callbacks=None, scheduler=None, **settings):
    """The Trainer after six steps, on the rows in their order."""
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(ROWS)

    model, data = gpt(), [{"input_ids": row, "labels": row} for row in ROWS]
    arguments = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "max_grad_norm": 0,
        "save_steps": 3,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    optimizer = make and make(model)
    trainer = InOrder(
        model,
        TrainingArguments("out", **arguments | settings),
        train_dataset=data,
        eval_dataset=data[:4],
        callbacks=callbacks,
        optimizers=(optimizer, scheduler and scheduler(optimizer)),
        optimizer_cls_and_kwargs=by_class and (optzero.Optimizer, by_class),
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def ended(*args, **settings):
    return weights(trained(*args, **settings).model)


def saved(folder):
    return weights(type(gpt()).from_pretrained(folder, dtype=torch.float64))


def looped(make, steps=6, factor=lambda _: 1):
    """The weights for evaluation after a plain loop."""
    model = gpt()
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    getattr(optimizer, "train", tuple)()
    for rows in ROWS.split(4)[:steps]:
        optimizer.zero_grad()
        model(input_ids=rows, labels=rows).loss.backward()
        optimizer.step()
        scheduler.step()
    getattr(optimizer, "eval", tuple)()
    return weights(model)


def averaged(steps=6, **options):
    from schedulefree import AdamWScheduleFree

    return looped(AdamWScheduleFree, steps, **options)


def test_a_plain_preset_has_its_own_values_and_the_trainers_decay():
    assert_same(ended(ADAMW), looped(torch.optim.AdamW, factor=lambda step: 1 - step / 6))


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {"learning_rate": 0.01, "weight_decay": 0.1, "gradient_accumulation_steps": 2},
        {"learning_rate": 5e-5, "weight_decay": 0.0, "adam_beta2": 0.9, "adam_epsilon": 1e-3},
    ],
)
def test_written_arguments_beat_a_presets_values(arguments, by_class):
    ours = {"by_class": {"preset": "adamw"}} if by_class else {"make": ADAMW}
    expected = ended(**arguments, warmup_steps=2)
    trainer = trained(**ours, **arguments, warmup_steps=2)
    assert isinstance(trainer.optimizer.optimizer, optzero.Modular)
    assert_same(weights(trainer.model), expected)
    assert_same(ended(**ours, **arguments, warmup_steps=2, resume="out/checkpoint-3"), expected)


@pytest.mark.parametrize(
    "config",
    [
        {"preset": "adamw", "weight_decay": 0.1},
        {"preset": "adamw", "nodes": {"WeightDecay": {"weight_decay": 0.1}}},
        {"chain": ["Adam", {"WeightDecay": 0.1}]},
    ],
)
def test_a_written_weight_decay_beats_the_trainers_default(config):
    expected = ended(learning_rate=0.01, weight_decay=0.1)
    assert_same(ended(by_class=config | {"lr": 0.01}), expected)


def test_the_first_beta_is_the_momentum_of_a_schedule_free_chain():
    from schedulefree import AdamWScheduleFree

    expected = looped(partial(AdamWScheduleFree, betas=(0.8, 0.95)))
    assert_same(ended(FREE, adam_beta1=0.8, adam_beta2=0.95), expected)


def test_of_two_written_rates_the_optimizers_holds_as_in_torch():
    with pytest.warns(optzero.ChainWarning, match="learning_rate is 0.5"):
        ours = ended(partial(ADAMW, lr=1e-3), learning_rate=0.5)
    assert_same(ours, ended(lambda model: torch.optim.AdamW(model.parameters()), learning_rate=0.5))


@pytest.mark.parametrize(
    "config", [COSINE, {"append": [{"Schedule": 6}]}], ids=["schedules", "node"]
)
def test_the_configs_schedule_replaces_the_default_decay(config):
    trainer = trained(partial(ADAMW, **config), logging_steps=1)
    factors = [(1 + torch.tensor(step / 6 * torch.pi, dtype=float).cos()) / 2 for step in range(7)]
    expected = looped(torch.optim.AdamW, factor=lambda step: factors[step].item())
    assert_same(weights(trainer.model), expected)
    if config is COSINE:
        logged = [row["learning_rate"] for row in trainer.state.log_history[:6]]
        assert logged == pytest.approx([1e-3 * factor.item() for factor in factors[:6]])
        assert_same(ended(partial(ADAMW, **config), "out/checkpoint-3"), expected)


def test_a_length_that_the_user_has_set_holds():
    def of_twelve(model):
        optimizer = ADAMW(model, total_steps="auto", schedules={"lr": {"decay": "linear"}})
        optimizer.total_steps = 12
        return optimizer

    assert_same(ended(of_twelve), looped(torch.optim.AdamW, factor=lambda step: 1 - step / 12))


def test_a_presets_rate_gives_way_also_after_an_override_and_under_lr_like():
    ours = ended(partial(ADAMW, weight_decay=0, lr_like="adamw"), learning_rate=0.01)
    assert torch.equal(ours, ended(partial(ADAMW, weight_decay=0, lr_like="adamw", lr=0.01)))


def test_groups_and_a_scheduler_made_from_the_arguments_need_no_change():
    def run(make):
        def by_hand(model):
            return make([{"params": model.parameters(), "lr": 0.01, "weight_decay": 0.1}])

        scheduler = torch.optim.lr_scheduler.ConstantLR
        return ended(by_hand, scheduler=scheduler, learning_rate=0.01, weight_decay=0.1)

    assert_same(run(ADAMW), run(torch.optim.AdamW))


def test_a_scheduler_of_the_users_holds():
    halving = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.5**step)
    assert_same(ended(FREE, scheduler=halving), averaged(factor=lambda step: 0.5**step))


@pytest.mark.parametrize(
    ("make", "settings", "remedy"),
    [
        (partial(ADAMW, **COSINE), {"lr_scheduler_type": "cosine"}, "both decay"),
        (partial(ADAMW, schedules={"lr": {"warmup": 2}}), {"warmup_steps": 2}, "both warm up"),
        (optzero.Spec(preset="prodigy"), {"learning_rate": 1e-5}, "`lr=1.0`"),
        (optzero.Spec(chain=["Adam"], lr=0.1), {"weight_decay": 0.1}, "add WeightDecay"),
        (
            ADAMW,
            {"learning_rate": 0.1, "scheduler": torch.optim.lr_scheduler.ConstantLR},
            "Build the optimizer with `lr=0.1`",
        ),
    ],
)
def test_what_cannot_hold_is_refused(make, settings, remedy):
    models = []
    with pytest.raises(optzero.ConfigError, match=remedy):
        trained(lambda model: models.append(model) or make(model), **settings)
    assert torch.equal(weights(models[0]), weights(gpt()))


@pytest.mark.parametrize("named", [False, True])
def test_every_saved_model_has_the_average(named):
    from transformers import TrainerCallback

    from optzero.transformers import FollowTrainer

    class Saves(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save |= state.global_step == 2

    callbacks = [Saves, *[FollowTrainer] * named]
    trainer = trained(FREE, callbacks=callbacks, warmup_steps=2)
    trainer.save_model("final")
    average = partial(averaged, factor=lambda step: min(1, step / 2))
    for folder, steps in [("out/checkpoint-2", 2), ("out/checkpoint-3", 3), ("final", 6)]:
        assert_same(saved(folder), average(steps))
    assert sum(isinstance(c, FollowTrainer) for c in trainer.callback_handler.callbacks) == 1
    resumed = ended(FREE, "out/checkpoint-3", save_strategy="no", warmup_steps=2)
    assert_same(resumed, average(6))


def test_the_best_model_is_loaded_as_it_was_saved():
    from transformers import TrainerCallback

    class Stops(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 5

    settings = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    assert_same(ended(FREE, callbacks=[Stops], **settings), averaged(3))


def test_a_callback_can_monitor_the_optimizer():
    from transformers import TrainerCallback

    monitors = []

    class Watches(TrainerCallback):
        def on_train_begin(self, *_, optimizer, **__):
            monitors.append(optimizer.monitor())

    trainer = trained(ADAMW, callbacks=[Watches])
    assert monitors == [trainer.optimizer.optimizer.monitor()]


@pytest.mark.parametrize("preset", ["soap", "muon"])
def test_the_trainer_resumes_exactly(preset):
    run = partial(ended, optzero.Spec(preset=preset), eval_strategy="steps", eval_steps=3)
    unbroken = run()
    assert torch.equal(run(resume="out/checkpoint-3"), unbroken)


def test_the_trainer_has_no_closure_to_give():
    with pytest.raises(RuntimeError, match="SAM needs a closure"):
        trained(optzero.Spec(preset="sam"))


def test_a_run_saved_with_torchs_adamw_continues():
    settings = {"learning_rate": 0.01, "weight_decay": 0.1}
    unbroken, resumed = ended(**settings), partial(trained, resume="out/checkpoint-3", **settings)
    assert_same(weights(resumed(by_class={"preset": "adamw"}).model), unbroken)
    with pytest.warns(optzero.StateWarning, match=r"NAG \(4 tensors\)"):
        assert resumed(by_class={"preset": "muon", "on_load": "config"}).state.global_step == 6
