"""Runs every check, and reports all that fail."""

import warnings
from collections.abc import Callable, Collection, Iterable
from functools import partial

import torch

from optzero.core.errors import ChainWarning
from optzero.core.kinds import PerTensor
from optzero.core.node import Node, walk
from optzero.core.registry import registry
from optzero.optimizer.modular import Source, Spec
from optzero.testing.fields import every_field_matters, ranges_hold, size_is_limited
from optzero.testing.promises import PROMISES

_NODE_CHECKS = (every_field_matters, ranges_hold, size_is_limited)


def check_node(node: type[Node], example: Source = None) -> None:
    """Checks that a node behaves as every node must: it resumes exactly, validates its fields, etc.

    The checks are listed in docs/writing-a-node.md. They do not know the node's formula.

    Args:
        node: The node's class. Its `exempt` may name checks and fields to leave out.
        example: A config that uses the node. By default the class's `example`.

    Raises:
        AssertionError: With every check that failed.

    Examples:
        >>> optzero.testing.check_node(optzero.nodes.Sign)
    """
    known = {check.__name__ for check in (*PROMISES, *_NODE_CHECKS)}
    if unknown := set(node.exempt) - known - set(node.model_fields):
        raise AssertionError(f"`exempt` names {sorted(unknown)}. The checks are {sorted(known)}.")
    alone = node.example.get("chain") == [node.__name__] and "nodes" not in node.example
    if example is None and alone:
        example = node.example | {"chain": [_on_its_shapes(node())]}
    if example is None and registry.get(node.__name__) is not node:
        raise AssertionError(f"Register {node.__name__}, so that its example can name it.")
    spec = Spec.load(node.example if example is None else example)
    checks = [partial(check, spec) for check in PROMISES]
    checks += [partial(check, spec, node) for check in _NODE_CHECKS]
    _run(node.__name__, checks, _exempt(spec))


def check_config(config: Source) -> None:
    """Runs the checks of `check_node` on a whole config, except those of single fields.

    Args:
        config: Whatever `Spec.load` takes. A check is left out if any of its nodes is exempt.

    Raises:
        AssertionError: With every check that failed.

    Examples:
        >>> optzero.testing.check_config({"lr": 0.01, "chain": [{"ClipNorm": 1}, "Adam"]})
    """
    spec = Spec.load(config)
    _run("The chain", [partial(check, spec) for check in PROMISES], _exempt(spec))


def _on_its_shapes(node: Node) -> Node:
    """The node; or if it declares which shapes it takes, a Split that gives it only those."""
    if not isinstance(node, PerTensor) or type(node).takes_shape is PerTensor.takes_shape:
        return node
    return registry["Split"](match=partial(_fits, node), then=node)


def _fits(node: PerTensor, param: torch.Tensor) -> bool:
    return node.takes_shape(tuple(param.shape))


def _exempt(spec: Spec) -> set[str]:
    return {name for _, node in walk(spec._blueprint.chain) for name in node.exempt}


def _run(subject: str, checks: Iterable[partial[None]], exempt: Collection[str]) -> None:
    """Runs all checks but the exempt, and raises one AssertionError for those that fail."""
    failures: dict[str, Exception] = {}
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore", ChainWarning)
        for check in checks:
            function: Callable[..., None] = check.func
            try:
                if function.__name__ not in exempt:
                    check()
            except Exception as error:
                failures[function.__name__] = error
    if failures:
        lines = [f"  {name}: {type(error).__name__}: {error}" for name, error in failures.items()]
        message = "\n".join([f"{subject} breaks its promises:", *lines])
        raise AssertionError(message.replace("AssertionError: ", "")) from next(
            iter(failures.values())
        )
