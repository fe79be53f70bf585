"""Every YAML and Python example in the manual runs as it stands, and every link leads somewhere."""

import ast
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torchzero as tz

import optzero
from optzero import authoring
from tests.test_docstrings import NAMES

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(language):
    """Those of sweeps.md are files for its commands, which tests/lab/test_manual.py tries.

    Those of training.md need real models, which tests/hosts/test_training_recipes.py has.
    Those of tutorial.md build on each other, in tests/test_tutorial.py.
    """
    return [
        pytest.param(found[2], id=f"{name}:{text.count(chr(10), 0, found.start()) + 1}")
        for name, text in TEXTS.items()
        for found in BLOCK.finditer(text)
        if found[1] == language and name not in ("sweeps.md", "training.md", "tutorial.md")
    ]


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch, own_registry):
    """An example may write files and register things, but may not draw a warning."""
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("error", optzero.ChainWarning)
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("text", blocks("yaml"))
def test_yaml_builds_and_steps(text):
    Path("example.yaml").write_text(text, encoding="utf-8")
    layers = [torch.nn.Embedding(3, 2), torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)]
    model = torch.nn.Sequential(*layers).double()
    optimizer = optzero.build(model, "example.yaml")
    optimizer.step(lambda: model(torch.arange(3)).flatten() / 3)
    assert all(param.isfinite().all() for param in model.parameters())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs(code):
    exec(compile(code, "<manual>", "exec"), {"__name__": "__main__"})


def anchors(text):
    headings = re.findall(r"^#+ (.*)$", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for link in re.findall(r"\]\((?!https?:)(\S+?)\)", BLOCK.sub("", TEXTS[name])):
        file, _, anchor = link.partition("#")
        target = PAGES[name].parent / (file or name)
        assert target.exists(), link
        assert not anchor or anchor in anchors(TEXTS[target.name]), link


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in TEXTS["README.md"]] == ["README.md"]


def test_the_architecture_names_real_files():
    for folder, names in re.findall(
        r"`([\w/]+)/(\w+\.py`(?:, `\w+\.py`)*)", TEXTS["architecture.md"]
    ):
        for name in re.findall(r"\w+\.py", names):
            assert (ROOT / "optzero" / folder / name).is_file()


def test_public_names_with_no_docstring_are_in_the_manual():
    text = TEXTS["api.md"] + TEXTS["writing-a-node.md"] + authoring.Slot.__doc__
    names = {*optzero.__all__, *authoring.__all__} - {thing.__name__ for thing in NAMES}
    assert [name for name in names if not re.search(rf"[`@ .]{name}\b", text)] == []
    traits = [name for name, own in authoring.Trait.__members__.items() if own and name[0] != "_"]
    assert [name for name in traits if f" {name}: " not in authoring.Trait.__doc__] == []


@pytest.mark.slow
def test_the_reference_is_current():
    command = [sys.executable, ROOT / "scripts/reference", "--check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


DIFFERENCES = re.findall(
    r"^\| `(\w+(?:\(.*?\))?)` \| ([-\de, ]+) \| (.*?) \| (.*?) \|",
    TEXTS["migrating.md"],
    re.MULTILINE,
)


@pytest.mark.parametrize(("call", "inputs", "theirs", "ours"), DIFFERENCES)
def test_the_differences_from_torchzero_are_as_listed(call, inputs, theirs, ours):
    name, _, arguments = call.partition("(")
    keywords = ast.parse(f"f({arguments or ')'}", mode="eval").body.keywords
    fields = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}

    def numbers(text):
        return [float(word) for word in text.split(",")]

    def outputs(make):
        weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
        optimizer = make([weight])
        for value in numbers(inputs):

            def closure(backward=True, value=value):
                weight.grad = torch.full_like(weight, value)
                return weight.new_tensor(-2.0)

            before = weight.item()
            optimizer.step(closure)
            yield before - weight.item()

    peer = getattr(tz.m, name, None) or getattr(tz.m.experimental, name)
    for listed, make in (
        (theirs, lambda params: tz.Optimizer(params, peer(**fields))),
        (ours, lambda params: optzero.build(params, chain=[{name: fields}], lr=1)),
    ):
        # The table has two or three digits.
        assert list(outputs(make)) == pytest.approx(numbers(listed), rel=0.015, abs=0)
