from pathlib import Path

import pytest
import torch
import yaml

pytestmark = pytest.mark.slow

REGRESSION = "task._target_=tests.lab.own_tasks.Regression"
BOWL = ("task._target_=tests.lab.own_tasks.Bowl", "optimizer=sgd")


def torch_on_rosenbrock(steps, schedule=None):
    x = torch.tensor([-1.2, 1], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.AdamW([x], lr=0.05, weight_decay=0.1)
    scheduler = schedule(optimizer) if schedule else None
    for _ in range(steps):
        optimizer.zero_grad()
        (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return x.detach()


@pytest.mark.parametrize(
    ("override", "schedule"),
    [
        ("schedule=constant", None),
        ("schedule=cosine", lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 30)),
        ("schedule=linear", lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0, 30)),
        (
            "+optimizer.total_steps=auto +optimizer.schedules.lr.decay=cosine",
            lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 30),
        ),
        ("warmup=9", lambda o: torch.optim.lr_scheduler.LinearLR(o, 0.1, 1, 9)),
    ],
)
def test_a_run_follows_a_plain_torch_loop(run, weights, override, schedule):
    settings = "task=rosenbrock steps=30 optimizer.lr=0.01 lr_scale=5 optimizer.weight_decay=0.1"
    assert run(*settings.split(), *override.split()).code == 0
    torch.testing.assert_close(weights()["x"], torch_on_rosenbrock(30, schedule), atol=1e-9, rtol=0)


def test_shampoo_learns_digits_and_leaves_its_results(run, metrics):
    done = run("task=digits", "optimizer=shampoo", "steps=105")
    last = metrics()["history"][-1]
    assert done.code == 0
    assert last["step"] == 105
    assert last["accuracy"] > 0.9
    assert "100%" in done.out
    assert f"loss {last['loss']:.4g}, accuracy {last['accuracy']:.4g}" in done.out
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    assert config["optimizer"]["nodes"]["Graft"]["direction"] == "Shampoo"
    assert config["steps"] == 105


def test_a_bare_run_needs_no_extra(spawn):
    script = (
        "import sys\n"
        "for name in 'sklearn scipy matplotlib joblib submitit optuna'.split():\n"
        "    sys.modules[name] = None\n"
        "from optzero.lab.run import main\n"
        "print(main(['steps=2', 'task.eval_windows=2']), main(['task=digits', 'hydra.run.dir=b']))"
    )
    done = spawn("-c", script)
    assert done.out.endswith("0 1\n"), done.err
    assert "Finished 2 steps" in done.out
    assert "`lab` extra" in done.err
    assert "Traceback" not in done.err


def test_the_seed_decides_the_run(run, weights):
    for folder, extra in [("a", "seed=1"), ("b", "seed=1"), ("c", "seed=2")]:
        # Evaluation draws random numbers too, and must not shift those of training.
        run(REGRESSION, "steps=6", extra, f"eval_every={1 if folder == 'a' else 5}", to=folder)
    torch.testing.assert_close(weights("a"), weights("b"), rtol=0, atol=0)
    assert not torch.allclose(weights("a")["net.0.weight"], weights("c")["net.0.weight"], atol=0.05)


def test_a_time_budget_counts_training_and_not_evaluation(run, metrics):
    run(REGRESSION, "task.eval_sleep=0.3", "steps=null", "seconds=0.2", "eval_every=100000")
    record = metrics()
    assert record["status"] == "finished"
    assert record["step"] > 1
    assert 0.2 <= record["train_seconds"] < 0.6 <= record["eval_seconds"]
    assert [point["step"] for point in record["history"]] == [0, record["step"]]


def test_validation_and_the_last_checkpoint_see_the_optimizers_eval_mode(run, metrics, weights):
    Path("peer.yaml").write_text("{_target_: tests.lab.own_tasks.TwoFaced, lr: 0.5}")
    assert run(BOWL[0], "optimizer=peer.yaml", "steps=2", "eval_every=1").code == 0
    assert [point["nearness"] for point in metrics()["history"]] == [-2, -1.5, -1.25]
    assert [point["train_loss"] for point in metrics()["history"][1:]] == [0.5, 0.125]
    assert weights()["x"] == 1.25


def test_a_line_search_gets_its_closure(run, metrics):
    Path("search.yaml").write_text("[LBFGS, StrongWolfe]")
    assert run("task=rosenbrock", "optimizer=search.yaml", "steps=60").code == 0
    assert metrics()["history"][-1]["distance"] < 1e-6


@pytest.mark.parametrize(
    ("lr", "steps", "reason"),
    [("1e100", 5, "training loss was inf at step 3"), ("3", 5, "rose from 0.5 to 512")],
)
def test_a_run_that_diverges_says_so(run, metrics, lr, steps, reason):
    done = run(*BOWL, f"optimizer.lr={lr}", f"steps={steps}")
    assert (done.code, metrics()["status"]) == (1, "diverged")
    assert reason in done.out


def test_own_task_and_chain_in_the_current_folder(run, metrics):
    Path("my_task.py").write_text("from tests.lab.own_tasks import Bowl")
    Path("bowl.yaml").write_text("task: {_target_: my_task.Bowl}\nsteps: 2")
    Path("my chains").mkdir()
    # It has a preset's name, is saved as Notepad would, and refers to its own keys and the run's.
    text = "lr: 0.5\r\nweight_decay: ${lr}\r\nseed: ${steps}\r\nchain: [WeightDecay]\r\n"
    Path("my chains/adamw.yaml").write_bytes(text.encode("utf-16"))
    done = run("task=bowl.yaml", "optimizer=my chains/adamw.yaml", "optimizer.lr=0.25")
    assert done.code == 0, done.err
    assert metrics()["history"][-1]["nearness"] == -((1 - 0.25 * 1.25) ** 2)
    assert metrics()["optimizer"]["seed"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer=shampo", "Did you mean shampoo?"),
        ("task=digit", "Did you mean digits?"),
        ("optimizer.lr=fast", "optimizer.lr: "),
        ("optimizer.nodes.Adam.betta1=0.5", "Did you mean beta1?"),
        ("optimizer=bad.yaml", "bad.yaml:3  nodes.Adam.beta1"),
        ("optimizer=absent.yaml", "absent.yaml  cannot be read"),
        ("optimizer.lr=1,2", "--multirun"),
        ("optimizer.chain=[Adam", "optimizer.chain=[Adam"),
        ("optimizer.lr=${nowhere}", "nowhere"),
        ("step=3", "Did you mean steps?"),
        ("steps=0", "steps: "),
        ("steps=null", "never end"),
        ("seed=true", "seed: "),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("metric=score", "true if a higher score is better"),
        ("device=gpu", "such as cpu"),
        ("device=cuda:99", "Try device=cpu"),
        ("task=custom", "task._target_ has no value"),
        ("task=text task.widht=8", "widht: The task has no such field. Did you mean width?"),
        ("task=text task.path=absent.txt", "absent.txt"),
        ("task._target_=absent.Task", "absent"),
        ("task._target_=builtins.dict", "A task is an nn.Module"),
        ("task=beale metric=distanse", "Did you mean distance?"),
        ("search=[lr]", "Add -m"),
        ("digits", "digits"),
    ],
)
def test_a_bad_config_gets_a_message_and_no_traceback(run, arguments, message):
    Path("bad.yaml").write_text("chain: [Adam]\nnodes:\n  Adam: {beta1: 2}\n")
    done = run(*arguments.split())
    assert done.code == 1
    assert message in done.err
    assert "raceback" not in done.err + done.out


def test_a_fault_in_a_task_keeps_its_traceback_in_a_file(run, metrics):
    Path("trap").touch()
    done = run(REGRESSION, "task.stop_at=2", "task.stop=fail")
    assert (done.code, metrics()["status"]) == (1, "failed")
    assert "out of coffee" in done.err
    assert "own_tasks.py" in Path("out/error.txt").read_text()


@pytest.mark.parametrize(("metric", "maximize"), [("accuracy", True), ("loss", False)])
def test_the_direction_follows_the_metric(run, metrics, metric, maximize):
    assert run("task=digits", "steps=1", f"metric={metric}").code == 0
    assert metrics()["maximize"] is maximize


def test_a_direction_that_is_at_odds_with_the_metric_is_pointed_out(run):
    assert "The highest loss will win" in run("task=beale", "steps=1", "maximize=true").err


@pytest.mark.parametrize(
    "config",
    [
        "chain: [{LR: 0.001}]",
        "{lr: 1, chain: [LR], groups: [{match: {max_ndim: 1}, nodes: {LR: 0.001}}]}",
    ],
)
def test_lr_scale_reaches_a_rate_wherever_it_is_written(run, weights, config):
    Path("own.yaml").write_text(config)
    assert run("task=rosenbrock", "steps=1", "optimizer=own.yaml", "lr_scale=2").code == 0
    [point] = weights().values()
    assert point.tolist() == pytest.approx([-1.2 + 0.002 * 215.6, 1 + 0.002 * 88])
