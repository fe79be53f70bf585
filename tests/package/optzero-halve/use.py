"""Fails unless this package's node and function have reached optzero, which is all it imports."""

import contextlib
import io
import json
from pathlib import Path

import torch

import optzero
from optzero.cli import main


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(list(arguments)) == 0
    return out.getvalue()


Path("halve.yaml").write_text("lr: 0.1\nchain: [{UnaryLambda: cubed}, Halve]\n")
weight = torch.ones(1, requires_grad=True)
weight.grad = torch.tensor([2.0])
optzero.build([weight], "halve.yaml").step()
torch.testing.assert_close(weight.item(), 1 - 0.1 * 2**3 / 2)

assert "Halves the update." in printed("nodes")
assert "Halve" in json.loads(printed("schema"))["definitions"]["entry"]["anyOf"][0]["enum"]
