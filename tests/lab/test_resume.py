import signal
from pathlib import Path

import pytest
import torch

from optzero.lab.report.runs import survey

pytestmark = pytest.mark.slow

RUN = [
    "task._target_=tests.lab.own_tasks.Regression",
    "task.stop_at=7",
    "optimizer=adamw",
    "steps=14",
    "eval_every=4",
    "schedule=cosine",
    "checkpoint_seconds=0",
]


@pytest.fixture
def assert_same(metrics, weights):
    def check(first, second):
        torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
        histories = [[p | {"seconds": 0} for p in metrics(f)["history"]] for f in (first, second)]
        assert histories[0] == histories[1]
        assert metrics(first)["status"] == "finished"

    return check


def test_an_interrupted_run_continues_bit_for_bit(run, metrics, assert_same, monkeypatch):
    run(*RUN, to="unbroken")
    Path("trap").touch()
    stopped = run(*RUN)
    assert (stopped.code, metrics()["status"]) == (130, "unfinished")
    assert "optzero run --resume out" in stopped.err
    Path("trap").unlink()
    monkeypatch.chdir("unbroken")
    resumed = run("--resume", "../out", to=None)
    monkeypatch.chdir("..")
    assert "Resuming from step 7" in resumed.out
    assert resumed.err == ""
    assert_same("out", "unbroken")


def test_a_run_killed_while_saving_keeps_its_previous_checkpoint(run, spawn, assert_same):
    run(*RUN, "task.stop=kill", to="unbroken")
    Path("trap").touch()
    killed = spawn("-m", "optzero.lab.run", *RUN, "task.stop=kill", "hydra.run.dir=out")
    assert killed.code == -signal.SIGKILL
    assert Path("out/checkpoint.pt.partial").exists()
    Path("trap").unlink()
    assert "Resuming from step 7" in run("--resume", "out", to=None).out
    assert_same("out", "unbroken")


def test_a_sweep_resumes_where_it_stopped(run, assert_same):
    sweep = ["-m", *RUN, "task.stop_at=99,7,98"]
    Path("trap").touch()
    assert run(*sweep).code == 130
    progress = [(each.record.status, each.record.step) for each in survey(Path("out")).runs]
    assert progress == [("finished", 14), ("unfinished", 7), ("unfinished", 0)]
    Path("trap").unlink()
    first = Path("out/0/metrics.json").read_bytes()
    assert "3 runs: 3 finished" in run("--resume", "out", to=None).out
    assert Path("out/0/metrics.json").read_bytes() == first
    assert_same("out/0", "out/1")


@pytest.mark.parametrize("mode", [[], ["-m"]])
def test_another_runs_folder_is_left_as_it_was(run, mode):
    def contents():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    run(*mode, "task=beale", "steps=3", "optimizer.lr=0.1")
    before = contents()
    refused = run(*mode, "task=beale", "steps=3", "optimizer.lr=0.2")
    assert refused.code == 1
    assert "optimizer.lr was 0.1 and is now 0.2" in refused.err
    assert contents() == before


def test_a_run_stopped_before_its_first_checkpoint_starts_again(run, assert_same):
    run(*RUN, to="unbroken")
    Path("trap").touch()
    run(*RUN, "checkpoint_seconds=1000")
    Path("trap").unlink()
    assert "Resuming" not in run(*RUN).out
    assert_same("out", "unbroken")


def test_a_damaged_checkpoint_is_named_and_kept(run, metrics):
    Path("trap").touch()
    run(*RUN)
    Path("out/checkpoint.pt").write_bytes(b"half")
    done = run(*RUN)
    assert done.code == 1
    assert "checkpoint.pt cannot be resumed" in done.err
    assert Path("out/checkpoint.pt").read_bytes() == b"half"
    assert [point["step"] for point in metrics()["history"]] == [0, 4]


def test_resume_needs_a_runs_folder(run):
    assert "has no readable plan.json" in run("--resume", ".", to=None).err
