"""The tutorial, followed from top to bottom in a folder that has only the examples."""

import csv
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from optzero.cli import main

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S)


def run(command):
    program, *arguments = shlex.split(command)
    if program == "optzero":
        assert main(arguments) == 0
    else:  # tests/hosts/test_examples.py trains the app for longer.
        subprocess.run([sys.executable, *arguments, "steps=3"], check=True)


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    names = {}
    for language, text in BLOCKS:
        if language == "yaml":
            file = Path(text.split()[1])
            file.parent.mkdir(parents=True)
            file.write_text(text)
        elif language == "sh":
            for command in text.splitlines():
                run(command)
        else:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                exec(text, names)

    with open("outputs/tutorial/ranking.csv", newline="") as ranking:
        assert len({row["loss_mean"] for row in csv.DictReader(ranking)}) == 4
    assert Path("outputs/tutorial/report.html").is_file()
    assert names["loss"] < 0.01
