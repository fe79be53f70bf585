"""Every public name has a docstring with its arguments, its result and an example, which is run."""

import doctest
import inspect
import re
import warnings
from functools import cached_property
from importlib import import_module
from typing import Annotated

import pytest
import torch

import optzero
from optzero import authoring, linalg, testing
from optzero.minimization import Result
from optzero.optimizer.monitor import Monitor

pytestmark = pytest.mark.filterwarnings("error::optzero.ChainWarning")

# What docs/api.md tells readers that the examples have imported.
IMPORTED = {"torch": torch, "optzero": optzero, "warnings": warnings, "Annotated": Annotated}
IMPORTED |= {name: getattr(authoring, name) for name in authoring.__all__}
HOSTS = ["optzero.lightning", "optzero.transformers"]
ENGINES_OWN = {"Monitor.follow"}


def public(module):
    """The functions and classes of ours that a module exports."""
    things = (inspect.unwrap(getattr(module, name)) for name in module.__all__)
    defined = [thing for thing in things if inspect.isfunction(thing) or inspect.isclass(thing)]
    return [thing for thing in defined if thing.__module__.startswith("optzero.")]


def members(cls):
    """The methods and properties that a class adds, as functions. An override needs no docs."""
    ours = [base for base in cls.__mro__[1:] if base.__module__.startswith("optzero.")]
    for name, member in list(vars(cls).items()):
        function = getattr(member, "fget", None) or getattr(member, "func", None) or member
        function = getattr(function, "__func__", function)
        new = name[0] != "_" and not any(name in vars(base) for base in ours)
        if new and inspect.isfunction(function) and function.__module__ == cls.__module__:
            yield function, isinstance(member, property | cached_property)


FOR_AUTHORS = [*public(authoring), *public(linalg)]
NAMES = list(dict.fromkeys([*public(optzero), *public(testing), Result, Monitor, *FOR_AUTHORS]))


def omissions(thing, *, brief=False, is_property=False):
    """A `brief` docstring may name the arguments in prose, and leave the example to its class."""
    text = thing.__doc__ or ""
    if not text or is_property:
        return [] if text else ["a docstring"]
    function = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    written = inspect.isfunction(function) and function.__code__.co_filename.endswith(".py")
    arguments = set(inspect.signature(function).parameters) - {"self", "cls"} if written else ()
    named = r"`{}\b" if brief else r"(?m)^ +\**{}: "
    found = [name for name in arguments if not re.search(named.format(name), text)]
    if inspect.isfunction(thing) and not brief:
        returns = thing.__annotations__["return"] is not None
        found += ["its result"] * (returns and not re.search("Returns:|Yields:", text))
    return found + ["an example"] * (not brief and not re.search(r"Examples:\s+>>> ", text))


@pytest.mark.parametrize("thing", NAMES, ids=lambda thing: thing.__name__)
def test_a_public_name_is_documented(thing):
    own = omissions(thing)
    if thing in (optzero.Optimizer, authoring.State, Monitor):
        # The first takes a config's keys, which the manual lists. Only optzero makes the others.
        own = [gap for gap in own if not gap.isidentifier()]
    missing = {thing.__name__: own}
    for function, is_property in members(thing) if inspect.isclass(thing) else ():
        brief = thing in FOR_AUTHORS
        missing[function.__qualname__] = omissions(function, brief=brief, is_property=is_property)
    assert {name: gaps for name, gaps in missing.items() if gaps and name not in ENGINES_OWN} == {}


def test_omissions_are_found():
    def scale(tensor, factor) -> float:
        """Scales a `tensor`."""

    assert sorted(omissions(scale)) == ["an example", "factor", "its result", "tensor"]
    assert omissions(scale, brief=True) == ["factor"]
    assert omissions(lambda: None) == ["a docstring"]


def run_examples(thing, **imported):
    inside = members(thing) if inspect.isclass(thing) else ()
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for each in (thing, *(function for function, _ in inside)):
        names = IMPORTED | imported | {"__name__": "__main__"}
        test = doctest.DocTestParser().get_doctest(each.__doc__ or "", names, each.__name__, "", 0)
        report = []
        with warnings.catch_warnings():
            doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
        assert not report, "".join(report)


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch, own_registry):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("thing", NAMES, ids=lambda thing: thing.__name__)
def test_its_examples_run(thing):
    run_examples(thing)


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_a_hosts_callbacks_are_documented_and_their_examples_run(host):
    """Their methods are hooks, which the host documents."""
    for callback in public(import_module(host)):
        assert omissions(callback) == []
        run_examples(callback, **{callback.__name__: callback})
