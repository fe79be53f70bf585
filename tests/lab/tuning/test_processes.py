"""How the tuner starts runs, and what it does when they or it are killed."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from hydra_plugins.optzero_sweeper.job import ORDER
from optzero.lab.training.ledger import Tuning
from tests.lab.tuning.bowl.app import wait_for
from tests.lab.tuning.bowl.formula import loss

pytestmark = pytest.mark.slow


def expected(trial, size=1):
    preset = None if trial.contestant == "app's own" else trial.contestant
    return pytest.approx(loss(preset, trial.settings["lr"], trial.seed, size))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_run_that_crashes_once_counts_as_if_it_had_not(bowl, trials):
    done = bowl(6, "+faults={1:raises_once,2:killed_once}")
    assert done.code == 0, done.err
    assert [t.score for t in trials()] == [expected(t) for t in trials()]
    assert [start["number"] for start in bowl.starts] == [0, 1, 1, 2, 2, 3, 4, 5]
    assert len({start["pid"] for start in bowl.starts} - {os.getpid()}) == 8
    assert "The best is soap, lr 0.004, with score 0.9." in done.out
    assert "\n+optzero/keep@model.optimizer=soap model.optimizer.lr=0.004\n" in done.out


def test_a_run_that_always_crashes_is_passed_over(bowl, trials):
    assert bowl(4, "+faults={1:raises,2:killed,3:exits}").code == 0
    assert [t.status for t in trials()] == ["finished", "failed", "failed", "failed"]
    reasons = ["OSError: the disk is away. See 1/error.txt.", "by signal 9", "exit code 3"]
    assert all(text in t.reason for text, t in zip(reasons, trials()[1:], strict=True))
    assert "in act_out" in Path("out/1/error.txt").read_text()


@pytest.mark.parametrize("jobs", ["hydra.sweeper.n_jobs=2", "hydra/launcher=joblib"])
def test_a_free_place_is_filled_at_once_and_has_its_own_devices(bowl, trials, monkeypatch, jobs):
    """Run 0 ends only after run 2, which could not begin if runs went in batches."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    more = ["hydra.launcher.n_jobs=2"] * ("joblib" in jobs)
    done = bowl(3, jobs, *more, "hydra.sweeper.devices=[0,1,3,4]", "+faults={0:outlasts_run_2}")
    assert done.code == 0, done.err
    seen = {start["number"]: start["devices"] for start in bowl.starts}
    assert seen == {0: "4,5", 1: "7,8", 2: "7,8"}
    assert [t.score for t in trials()] == [expected(t) for t in trials()]


def test_the_search_runs_on_the_proxy_and_the_last_runs_without_it(bowl, trials):
    done = bowl(8, "size=4", "hydra.sweeper.proxy={size:1}")
    assert [start["size"] for start in bowl.starts] == [1] * 5 + [4] * 3
    full = [(t.contestant, t.settings["lr"]) for t in trials()[5:]]
    assert full == [("soap", 0.004), ("soap", 0.002), ("soap", 0.001)]
    assert "The best is soap, lr 0.001, with score 0.9 at full size." in done.out
    assert "With the proxy, the app's own optimizer has 1.182, so the gain is 0.282." in done.out
    assert "\n+optzero/keep@model.optimizer=soap\n" in done.out


@pytest.mark.parametrize(("fault", "said"), [("code", "formula.py has"), ("config", "size was 1")])
def test_an_edit_during_the_search_stops_it(bowl, trials, fault, said):
    done = bowl(5, f"+faults={{1:edits_{fault}}}")
    assert (done.code, len(trials())) == (1, 2)
    assert said in done.err and "tune a copy" in done.err


def test_after_a_kill_the_same_command_goes_on_unless_the_code_has_changed(bowl, trials):
    """With Hydra's own folders, which are named by the time."""
    words = bowl.words(3, "+faults={1:hangs_once}", to=None)
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL) as tuner:
        wait_for(lambda: Path("pids").exists() and Path("pids").read_text())
        tuner.kill()
    wait_for(lambda: all(is_gone(int(pid)) for pid in Path("pids").read_text().split()))
    [first] = Path("multirun").glob("*/*")
    code = Path("formula.py").read_text()

    Path("formula.py").write_text(code.replace("1.0", "2.0"))
    assert "formula.py has changed since the search" in bowl(3, words[-1], to=None).out
    [second] = set(Path("multirun").glob("*/*")) - {first}
    assert trials(second)[0].score == pytest.approx(1 + loss(None, 1e-3))

    Path("formula.py").write_text(f"# A comment is no change.\n{code}")
    assert "Going on after 1 run(s)" in bowl(3, words[-1], to=None).out
    assert [t.score for t in trials(first)] == [expected(t) for t in trials(first)]
    assert Tuning.load(first).done


def test_a_run_ends_if_the_tuner_has_died_before_it_began(bowl):
    with subprocess.Popen([sys.executable, "-c", ""]) as tuner:
        pass
    order = {ORDER: json.dumps([tuner.pid, 0, ["+faults={0:hangs_once}"]])}
    run = [sys.executable, *bowl.words(3)]
    done = subprocess.run(run, env=os.environ | order, start_new_session=True, timeout=100)
    assert done.returncode == -signal.SIGKILL


def test_ctrl_c_ends_the_runs_and_says_how_to_go_on(bowl, trials, monkeypatch):
    def interrupted(_):
        wait_for(lambda: Path("pids").exists() and Path("pids").read_text())
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr("optzero.lab.tuning.workers.Workers.next_ended", interrupted)
    done = bowl(3, "+faults={0:hangs_once}")
    assert (done.code, "the same command goes on" in done.err) == (130, True)
    wait_for(lambda: all(is_gone(int(pid)) for pid in Path("pids").read_text().split()))
    assert [(t.status, t.crashes) for t in trials()] == [("unfinished", 0)]


def test_under_submitit_each_run_counts_once(bowl, trials):
    """Jobs have two tasks. One job dies beside another, and one is pre-empted."""
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    faults = "+faults={1:killed_once,2:preempted_once}"
    words = bowl.words(3, *launcher, "hydra.sweeper.n_jobs=2", faults)
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert [t.score for t in trials()] == [expected(t) for t in trials()]
    assert Counter(start["number"] for start in bowl.starts if not start["rank"]) == {
        0: 1,
        1: 2,
        2: 2,
    }
    assert [trial.crashes for trial in trials()] == [0, 1, 0]


def test_the_ranks_that_lightning_starts_join_their_run(spawn, trials):
    """With `-m` last, where the overrides that Lightning adds for its ranks would not be read."""
    words = ["hydra/sweeper=optzero", "hydra.sweeper.budget=1s", "hydra.sweeper.presets=[sgd]"]
    words += ["hydra.sweep.dir=out", "steps=4", "-m"]
    done = spawn("-m", "tests.lab.tuning.ddp_app", *words)
    assert done.code == 0, done.err
    assert [trial.score for trial in trials()] == pytest.approx([0.99**8 / 2])
    assert sorted(Path("log").read_text().splitlines()) == ["0 0.01", "1 0.01"]
