"""`optzero nodes` and `optzero schema`."""

import argparse
import json
import shutil
import textwrap
from collections.abc import Iterator

from optzero.config.reference.describe import Description, describe, families
from optzero.config.reference.schema import json_schema
from optzero.core.errors import ConfigError
from optzero.core.registry import registry


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the node to describe")


def nodes(options: argparse.Namespace) -> int:
    if options.name is None:
        print("\n".join(_listing()))
        return 0
    try:
        node = registry[options.name]
    except KeyError as error:
        raise ConfigError(error.args[0]) from None
    print("\n".join(_page(describe(node))))
    return 0


def schema(options: argparse.Namespace) -> int:
    print(json.dumps(json_schema(), indent=1))
    return 0


def _listing() -> Iterator[str]:
    for family, members in families().items():
        yield family
        width = max(len(node.__name__) for node in members)
        for node in members:
            yield _wrapped(f"  {node.__name__:<{width}}  ", describe(node).summary)
        yield ""
    yield "`optzero nodes NAME` describes one."


def _page(node: Description) -> Iterator[str]:
    yield f"{node.name}\n\n{node.doc}\n"
    yield "(In formulas, u is the update, g the gradient, p the parameters and t the step.)\n"
    for key, text in node.facts.items():
        yield _wrapped(f"{key}: ", text)
    if node.fields:
        yield "\nFields:"
    for field in node.fields:
        default = "(required)" if field.default == "required" else f"= {field.default}"
        yield f"  {field.name} {default}: {field.values}"
        yield _wrapped("      ", field.meaning)
    if node.exemptions:
        yield "\nExempt from:"
    for promise, reason in node.exemptions.items():
        yield _wrapped(f"  {promise}: ", reason)
    yield f"\nExample:\n{textwrap.indent(node.example.rstrip(), '  ')}"


def _wrapped(start: str, text: str) -> str:
    width = max(shutil.get_terminal_size((100, 24)).columns, len(start) + 30)
    return (
        textwrap.fill(text, width, initial_indent=start, subsequent_indent=" " * len(start))
        or start
    )
