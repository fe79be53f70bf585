import csv
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml

from optzero.lab.report import main
from optzero.lab.report.intervals import Estimate
from optzero.lab.report.ranking import rank
from optzero.lab.report.runs import survey
from optzero.lab.report.schedules import trajectories_of
from optzero.lab.training.record import Plan, Record
from optzero.optimizer.modular import Spec


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(losses, lr=0.1, seed=0, status="finished", optimizer="adam", task="toy", **more):
    """A run evaluated every 10 steps, at 2 seconds each."""
    config = {"lr": lr, "chain": ["Adam"]}
    identity = {"seed": seed, "optimizer": config, "steps": 20, "seconds": None}
    return Record(
        status=status,
        task=task,
        metric="loss",
        maximize=False,
        labels={"optimizer": optimizer, "optimizer.lr": str(lr), "seed": str(seed)},
        history=[{"step": 10 * i, "seconds": 2 * i, "loss": x} for i, x in enumerate(losses)],
        optimizer=config,
        identity=identity | {"schedule": "constant", "warmup": 0},
    ).model_copy(update=more)


def save(*records):
    for index, each in enumerate(records):
        Path(f"runs/{index}").mkdir(parents=True)
        each.save(Path(f"runs/{index}"))


def entries(*records, baseline=None):
    save(*records)
    [ranking] = rank(survey(Path("runs")).runs, baseline)
    return ranking.entries


def sheet(name):
    with open(f"runs/{name}.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(Path("runs/report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append((self.lasttag, data))


def test_the_report_pools_seeds_and_names_the_winner(capsys):
    save(
        *(record([9, 5, end], 0.1, seed) for seed, end in enumerate([1, 2, 3])),
        *(record([9, 2, end], 0.2, seed) for seed, end in enumerate([0.5, 4.5, 2.5])),
        record([9], 0.4, status="diverged"),
        record([9, 0.1], 0.05, status="unfinished"),
    )
    assert main(["runs"]) == 0
    names = ("rank", "optimizer.lr", "status", "loss_mean", "loss_sd")
    assert [tuple(row[name] for name in names) for row in sheet("ranking")] == [
        ("1", "0.1", "finished", "2.0", "1.0"),
        ("2", "0.2", "finished", "2.5", "2.0"),
        ("", "0.05", "unfinished", "", ""),
        ("", "0.4", "diverged", "", ""),
    ]
    assert [row["final_loss"] for row in sheet("runs")][:3] == ["1.0", "2.0", "3.0"]
    out = capsys.readouterr().out
    assert "2.0000 ± 1.0000" in out
    # The paired differences are -0.5, 2.5 and -0.5: their standard error is 1, and t is 4.30.
    assert "is 0.5 ± 4.3 (95% interval): too close to call" in out
    assert Spec.load("runs/best.yaml") == Spec(lr=0.1, chain=["Adam"])
    page = Page()
    assert page.tags.count("svg") == 2
    assert all(link.startswith("#") for link in page.links)
    assert ("td", "unfinished") in page.texts
    listings = [yaml.safe_load(text) for tag, text in page.texts if tag == "pre"]
    unset = dict.fromkeys(["weight_decay", "betas", "eps", "momentum"])
    assert {"lr": 0.1, "chain": ["Adam"], **unset} in listings


def test_a_setting_with_a_diverged_seed_ranks_below_sound_ones():
    found = entries(record([9, 1]), record([9], seed=1, status="diverged"), record([9, 5], 0.2))
    assert [(e.rank, e.status) for e in found] == [(1, "finished"), (2, "1 of 2 diverged")]


def test_a_maximised_metric_ranks_high_first():
    found = entries(record([0, 1], 0.1, maximize=True), record([0, 2], 0.2, maximize=True))
    assert [entry.mean("loss") for entry in found] == [2, 1]


@pytest.mark.parametrize(
    ("ends", "edges"),
    [
        ({0.1: 1, 0.2: 2, 0.4: 3}, ["the smallest optimizer.lr"]),
        ({0.1: 2, 0.2: 1, 0.4: 3}, []),
        ({0.1: 3, 0.2: 2, 0.4: 1}, ["the largest optimizer.lr"]),
        ({0: 1, 0.2: 2}, []),
    ],
)
def test_the_edge_of_each_optimizers_own_grid_is_flagged(ends, edges):
    wider = [record([9, 8 + abs(lr - 1)], lr, optimizer="sgd") for lr in (0.01, 1, 9)]
    found = entries(*(record([9, end], lr) for lr, end in ends.items()), *wider)
    assert [entry.edges for entry in found] == [edges] + [[]] * (len(found) - 1)


@pytest.mark.usefixtures("no_figures")
def test_steps_and_seconds_to_the_baseline(capsys):
    save(
        record([9, 5, 3]),
        record([9, 2.5, 1], optimizer="soap"),
        record([9, 8, 4], optimizer="sgd"),
    )
    assert main(["runs", "--baseline", "adam"]) == 0
    reached = [(row["steps_to_baseline"], row["seconds_to_baseline"]) for row in sheet("ranking")]
    assert reached == [("10.0", "2.0"), ("20.0", "4.0"), ("", "")]
    assert "in 10 steps and 2 s, where the next best takes 20 and 4 s" in capsys.readouterr().out


def test_seeds_that_end_at_different_steps_share_a_curve():
    [entry] = entries(record([9, 5, 3]), record([7, 3, 2, 1], seed=1))
    assert [(p["step"], p["mean"]) for p in entry.curve("loss")] == [
        (0, 8),
        (10, 4),
        (20, 2.5),
        (25, 2),
    ]


def test_only_seeds_of_one_config_are_pooled():
    runs = [record([9, end], seed=seed) for seed, end in enumerate([1, 2, 3, 4])]
    runs[1].identity["optimizer"] = {"lr": 0.1, "chain": ["Lion"]}
    for run, split in zip(runs, [0, 0, 2, 7], strict=True):  # Only in the third is it the seed.
        run.identity["task"] = {"seed": split}
    found = [
        (entry.finals("loss"), entry.labels["optimizer.chain.0"], entry.labels["task.seed"])
        for entry in entries(*runs)
    ]
    assert found == [([1, 3], "Adam", "0"), ([2], "Lion", "0"), ([4], "Adam", "7")]


def test_a_difference_that_no_label_shows_is_named():
    runs = [record([9, 1], 0.1), record([9, 2], 0.2)]
    runs[1].identity["warmup"] = 5
    save(*runs)
    [ranking] = rank(survey(Path("runs")).runs)
    assert ranking.unlabelled() == ["warmup"]


def test_unpaired_seeds_get_welchs_interval_and_equal_ones_no_margin():
    # Both variances are 1, so there are 4 degrees of freedom, where t is 2.776.
    lead = Estimate.of_difference({0: 4, 1: 5, 2: 6}, {3: 1, 4: 2, 5: 3})
    assert (lead.mean, lead.margin) == pytest.approx((3, 2.776 * (2 / 3) ** 0.5), rel=1e-3)
    assert Estimate.of([2, 2]) == Estimate(2, 0)
    assert Estimate.of_difference({0: 4, 1: 5}, {0: 1}) == Estimate(3.5, None)


def test_a_repeated_seed_is_one_sample():
    [entry] = entries(record([9, 1]), record([9, 1]), record([9], status="unfinished"))
    assert (entry.status, entry.spread("loss")) == ("finished", None)


@pytest.mark.usefixtures("no_figures")
def test_tasks_are_ranked_apart():
    save(record([9, 1], 0.1), record([9, 2], 0.2, task="other"))
    assert main(["runs"]) == 0
    assert [row["rank"] for row in sheet("ranking")] == ["1", "1"]
    assert yaml.safe_load(Path("runs/best-other-loss.yaml").read_text())["lr"] == 0.2


def test_runs_that_never_started_and_damaged_ones_are_owned_up_to(capsys):
    planned = [record([], lr, status="unfinished") for lr in (0.1, 0.2)]
    save(planned[0])
    Path("runs/0/metrics.json").write_text("{")
    Plan(arguments=[], cwd=".", sweep=True, count=2, runs=planned).save(Path("runs"))
    assert main(["runs"]) == 0
    out = capsys.readouterr().out
    assert "2 runs: 2 unfinished" in out
    assert "metrics.json cannot be read" in out
    assert "no winner" in out
    assert not Path("runs/best.yaml").exists()


def test_labels_stay_text(capsys):
    labels = ["=1+1", "<script>x</script>", r"$\frac$ & [/b]", "_under", '-a,"b"']
    save(*(record([9, i + 1], optimizer=label) for i, label in enumerate(labels)))
    assert main(["runs"]) == 0
    quoted = ["'=1+1", *labels[1:4], '\'-a,"b"']
    assert [row["optimizer"] for row in sheet("ranking")] == quoted
    page, out = Page(), capsys.readouterr().out
    assert "script" not in page.tags
    for label in labels:
        assert ("td", label) in page.texts
        assert page.texts.count(("text", label)) == 2  # A tick, and the legend.
        assert label in out


def test_without_matplotlib_the_extra_is_named(monkeypatch, capsys):
    save(*(record([9, lr + seed], lr, seed) for lr in (1, 2) for seed in (0, 1)))
    for module in ("matplotlib", "scipy.stats"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["runs"]) == 1
    assert "`lab` extra" in capsys.readouterr().err
    assert sheet("ranking")[0]["loss_mean"] == "1.5"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "not a folder"),
        (["empty"], "holds no runs"),
        (["runs", "--baseline", "adm"], "Did you mean adam?"),
        (["runs", "--out", "runs/0/metrics.json"], "--out"),
    ],
)
def test_bad_arguments_are_explained(capsys, arguments, message):
    save(record([9, 1]))
    Path("empty").mkdir()
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("no_figures")
def test_a_report_replaces_its_own_winners_and_no_copy_of_them():
    save(record([3, 1]))
    assert main(["runs"]) == 0
    shutil.copy("runs/best.yaml", "runs/best-by-loss.yaml")
    Path("runs/more").mkdir()
    record([3, 2], task="other").save(Path("runs/more"))
    assert main(["runs"]) == 0
    found = {path.name for path in Path("runs").glob("*.yaml")}
    assert found == {"best-toy-loss.yaml", "best-other-loss.yaml", "best-by-loss.yaml"}


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("reported", [False, True])
@pytest.mark.parametrize("name", ["best.yaml", "ranking.csv", "runs.csv", "report.html"])
def test_a_users_own_or_edited_file_is_left_as_it_is(capsys, name, reported):
    save(record([3, 1]))
    if reported:
        main(["runs"])
    with open(f"runs/{name}", "a") as file:
        file.write("# mine")
    before = Path("runs", name).read_bytes()
    for _ in range(2):
        assert main(["runs"]) == 1
        out, err = capsys.readouterr()
        assert f"{name} is not from a report" in err and err.count("\n") == 1
        assert Path("runs", name).read_bytes() == before
    assert out.count("Wrote") == 3


@pytest.mark.usefixtures("no_figures")
def test_runs_can_be_ranked_by_their_best_value_or_by_another_metric(capsys):
    runs = [record([3, 1, 2.5], lr=0.1), record([3, 2.2, 2], lr=0.2), record([3, 3, 3], lr=0.3)]
    for run, f1 in zip(runs, (0.5, 0.4, 0.9), strict=True):
        run.history[-1]["f1"] = f1
    save(*runs)

    def order(*flags):
        assert main(["runs", *flags]) == 0
        return [row["optimizer.lr"] for row in sheet("ranking")]

    assert order() == ["0.2", "0.1", "0.3"]
    assert order("--best") == ["0.1", "0.2", "0.3"]
    assert [sheet("ranking")[0][key] for key in ("loss_mean", "step_mean")] == ["1.0", "10.0"]
    assert order("--metric", "f1", "--maximize") == ["0.3", "0.1", "0.2"]
    assert yaml.safe_load(Path("runs/best.yaml").read_text())["lr"] == 0.3
    assert main(["runs", "--metric", "f1"]) == main(["runs", "--metric", "los"]) == 1
    said = capsys.readouterr().err
    assert "Add --maximize if a higher f1 is better" in said and "Did you mean loss?" in said


@pytest.mark.usefixtures("no_figures")
def test_a_stopped_run_is_shown_as_stopped_and_not_ranked():
    save(record([3, 2, 2]), record([3, 1], lr=0.2, status="stopped"))
    assert main(["runs"]) == 0
    assert [(row["rank"], row["status"]) for row in sheet("ranking")] == [
        ("1", "finished"),
        ("", "stopped"),
    ]
    assert ("td", "stopped") in Page().texts


def test_schedules_are_drawn():
    schedules = {"lr": {"decay": "linear"}, "Adam": {"beta1": {"warmup": 10}}}
    config = {"lr": 0.1, "chain": ["Adam"], "schedules": schedules, "total_steps": "auto"}
    [entry] = entries(record([3, 2, 1]).model_copy(update={"optimizer": config}))
    ends = {c.name: (c.values[0], c.values[-1], c.steps[-1]) for c in trajectories_of(entry)}
    assert ends["lr"] == pytest.approx((0.1, 0.005, 20))
    assert ends["Adam.beta1"] == pytest.approx((0.09, 0.9, 20))
    assert main(["runs"]) == 0
    assert ("text", "Adam.beta1") in Page().texts
