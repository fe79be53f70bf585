"""A sweep of a Lightning app is ranked by `optzero report`, and its winner goes on."""

import csv
import json
import pickle
import shutil
import sys
from pathlib import Path

import hydra
import pytest
import torch
import yaml
from hydra.utils import instantiate

import optzero
from optzero.cli import main
from tests.hosts.apps.regression import BASE, CONF, batches, loss_of, network, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec|is smaller than)"),
]

RECORD = [
    "+callbacks.r._target_=optzero.lightning.RecordRun",
    "+callbacks.r.metric=validation",
    "+callbacks.r.maximize=false",
]
ADAMW = "+optzero@model.optimizer=adamw"


@pytest.fixture
def app(lit, monkeypatch):
    """Runs the app under Hydra in this process, and gives each job's trainer."""
    shutil.copytree(CONF, "conf")
    monkeypatch.setattr("optzero.lab.report.figures.svg", lambda *_: "")  # Drawing is slow.

    def launch(*words, **options):
        trainers = []

        def job(cfg):
            callbacks = [instantiate(callback) for callback in cfg.callbacks.values()]
            model = instantiate(cfg.model)
            trainers.append(lit.fit(model, batches(4), callbacks=callbacks, **options))
            return trainers[-1].callback_metrics.get("validation")

        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        monkeypatch.setattr(sys, "argv", ["app", *RECORD, "hydra/job_logging=none", *words])
        hydra.main(str(Path("conf").resolve()), "inline", **BASE)(job)()
        return trainers

    return launch


def record(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def validation_loss(trainer):
    return loss_of(trainer.model.net, batches(4)[0]).item()


def test_a_sweep_is_ranked_and_its_winner_runs_again(app, capsys):
    grid = ["+optzero@model.optimizer=adamw,lion", "model.optimizer.lr=1e-3,1e-2"]
    trainers = app(*grid, "hydra.sweep.dir=race", "-m", max_epochs=2)
    losses = list(map(validation_loss, trainers))
    best = losses.index(min(losses))

    assert main(["report", "race"]) == 0
    assert f"The best setting ran in race/{best}." in capsys.readouterr().out
    rows = list(csv.DictReader(Path("race/ranking.csv").read_text().splitlines()))
    assert [float(row["validation_mean"]) for row in rows] == pytest.approx(sorted(losses))
    assert {(row["optimizer"], row["optimizer.lr"]) for row in rows} == {
        (name, lr) for name in ("adamw", "lion") for lr in ("0.001", "0.01")
    }
    assert [point["step"] for point in record("race/0")["history"]] == [4, 8]

    Path("conf/optzero").mkdir()
    shutil.copy("race/best.yaml", "conf/optzero")
    [again] = app("+optzero@model.optimizer=best", max_epochs=2)
    assert torch.equal(weights(again.model), weights(trainers[best].model))


def test_seeds_are_pooled_and_torchs_optimizer_is_described(app):
    app("+seed=0,1", "hydra.sweep.dir=race", "-m")
    assert main(["report", "race"]) == 0
    [row] = csv.DictReader(Path("race/ranking.csv").read_text().splitlines())
    assert (row["optimizer"], row["finished_seeds"]) == ("AdamW", "2")
    winner = yaml.safe_load(Path("race/best.yaml").read_text())
    assert type(instantiate(winner, params=network().parameters())) is torch.optim.AdamW


def test_all_that_validation_logs_is_kept_and_nothing_of_training(app, lit, monkeypatch):
    def logging(hook, name):
        usual = getattr(lit.Regressor, hook)

        def step(self, batch, index):
            self.log(name, float(self.global_step))
            return usual(self, batch, index)

        monkeypatch.setattr(lit.Regressor, hook, step)

    logging("training_step", "loss")
    logging("validation_step", "accuracy")
    app("hydra.run.dir=out", max_epochs=2)
    history = record("out")["history"]
    assert [sorted(point) for point in history] == [
        ["accuracy", "seconds", "step", "validation"]
    ] * 2
    assert [point["accuracy"] for point in history] == [4, 8]


def test_a_resumed_run_keeps_its_curve(app):
    spec = [ADAMW, "model.optimizer._target_=optzero.Spec", "model.optimizer._partial_=false"]
    app(*spec, "hydra.run.dir=first")[0].save_checkpoint("last.ckpt")
    app(*spec, "hydra.run.dir=second", resume={"ckpt_path": "last.ckpt"}, max_epochs=2)
    first, second = record("first")["history"], record("second")["history"]
    assert [point["step"] for point in second] == [4, 8]
    assert second[0] == first[0] and second[1]["seconds"] > first[0]["seconds"]


def test_a_resumed_run_is_labelled_with_the_settings_that_it_loaded(app):
    spec = [ADAMW, "model.optimizer._target_=optzero.Spec", "model.optimizer._partial_=false"]
    app(*spec, "model.optimizer.lr=0.02", "hydra.run.dir=first")[0].save_checkpoint("last.ckpt")
    with pytest.warns(optzero.ChainWarning, match="checkpoint's settings"):
        resume = {"ckpt_path": "last.ckpt"}
        app(*spec, "model.optimizer.lr=0.5", "hydra.run.dir=second", resume=resume, max_epochs=2)
    assert record("second")["labels"]["optimizer.lr"] == "0.02"


def test_the_winner_takes_no_betas_from_the_apps_old_config(app):
    [won] = app("+optzero@model.optimizer=soap", "~model.optimizer.betas", "hydra.run.dir=race")
    assert main(["report", "race"]) == 0
    Path("conf/optzero").mkdir()
    shutil.copy("race/best.yaml", "conf/optzero")
    [again] = app("+optzero@model.optimizer=best")
    assert again.optimizers[0].defaults["betas"] == (0.95, 0.95)
    assert torch.equal(weights(again.model), weights(won.model))


def test_a_kept_winner_runs_again_from_its_file(app):
    [won] = app("+optzero/keep@model.optimizer=lion", "hydra.run.dir=race")
    assert main(["report", "race"]) == 0
    Path("conf/optzero").mkdir()
    shutil.copy("race/best.yaml", "conf/optzero")
    [again] = app("+optzero@model.optimizer=best")
    assert torch.equal(weights(again.model), weights(won.model))


def test_a_preset_at_the_wrong_key_is_not_ranked_as_if_it_had_run(app):
    with pytest.raises(optzero.ConfigError, match="did not reach the trainer, which uses AdamW"):
        app("+optzero@optimizer=lion")


def test_the_report_tells_of_jobs_without_a_record_and_of_early_scores(app, capsys):
    sweep = [ADAMW, "model.optimizer.lr=1e-3,1e-2", "+seed=range(2)", "hydra.sweep.dir=race", "-m"]
    app(*sweep, max_epochs=3, check_val_every_n_epoch=2)
    shutil.rmtree("race/3")
    assert main(["report", "race"]) == 0
    said = capsys.readouterr().out
    assert "3 of its 4 jobs have a record" in said
    assert "one at step 8 of 12" in said


@pytest.mark.parametrize(("stop_early", "steps"), [(True, range(4)), (False, [8])])
def test_a_run_that_blows_up_is_marked_and_ended_only_on_request(app, stop_early, steps):
    words = ["+optzero@model.optimizer=sgd", "model.optimizer.lr=1e300", "hydra.run.dir=out"]
    [trainer] = app(*words, f"+callbacks.r.stop_early={stop_early}", max_epochs=2)
    assert record("out")["status"] == "diverged"
    assert trainer.global_step in steps


@pytest.mark.parametrize(("stop_early", "steps"), [(True, 8), (False, 12)])
def test_a_loss_that_has_risen_tenfold_can_end_the_run(app, stop_early, steps):
    words = ["+optzero@model.optimizer=sgd", "model.optimizer.lr=3", "hydra.run.dir=out"]
    [trainer] = app(*words, f"+callbacks.r.stop_early={stop_early}", max_epochs=3)
    first, second = (point["validation"] for point in record("out")["history"][:2])
    assert second > 10 * first
    assert trainer.global_step == steps


def test_the_tuner_stops_a_hopeless_run_and_the_app_goes_on(app, monkeypatch):
    monkeypatch.setattr("optzero.lab.tuning.sweeper._LOCAL_LAUNCHERS", ())  # In this process.
    sweeper = ["hydra/sweeper=optzero", "hydra.sweeper.presets=[adamw]", "hydra.sweeper.n_trials=7"]
    words = [*sweeper, "model.optimizer.lr=0.05", "hydra.sweep.dir=race", "-m"]
    trainers = app(*words, max_epochs=10)
    statuses = [record(f"race/{number}")["status"] for number in range(7)]
    assert "stopped" in statuses
    for trainer, status in zip(trainers, statuses, strict=True):
        assert (trainer.global_step == 40) == (status == "finished")
    assert "stopped at step" in Path("race/report.html").read_text()


def test_a_metric_that_is_not_logged_fails_the_run(app):
    with pytest.raises(optzero.ConfigError, match="Did you mean validation?"):
        app("callbacks.r.metric=validatoin", "hydra.run.dir=out")
    assert record("out")["status"] == "failed"


def test_a_trainer_that_does_not_validate_is_refused(app):
    with pytest.raises(optzero.ConfigError, match="does none"):
        app(limit_val_batches=0)


def test_nothing_is_overwritten(app):
    app(ADAMW, "hydra.run.dir=out")
    before = record("out")
    with pytest.raises(optzero.ConfigError, match="other settings"):
        app("hydra.run.dir=out")
    assert record("out") == before

    Path("out/metrics.json").write_text('{"mine": 1}')
    with pytest.warns(optzero.ChainWarning, match="is not a record"):
        app("hydra.run.dir=out")
    assert record("out") == {"mine": 1}
    assert json.loads(Path("out/optzero-metrics.json").read_text())["status"] == "finished"


def test_a_copy_records_where_there_is_no_job_as_under_ddp_spawn(app, lit, monkeypatch):
    fit = lit.fit

    def elsewhere(model, data, callbacks):
        copies = pickle.loads(pickle.dumps(callbacks))
        hydra.core.hydra_config.HydraConfig.instance().cfg = None
        return fit(model, data, callbacks=copies)

    monkeypatch.setattr(lit, "fit", elsewhere)
    app(ADAMW, "hydra.run.dir=out")
    assert (record("out")["status"], record("out")["labels"]["optimizer"]) == ("finished", "adamw")


def test_it_needs_hydra(lit, monkeypatch):
    from optzero.lightning import RecordRun

    monkeypatch.setattr(hydra.core.hydra_config.HydraConfig.instance(), "cfg", None)
    with pytest.raises(optzero.ConfigError, match="@hydra.main"):
        lit.fit(
            lit.Regressor(optzero.Spec(preset="adam")), batches(1), callbacks=[RecordRun("loss")]
        )
