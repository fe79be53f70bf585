"""Reads YAML or JSON into plain data that remembers its lines. No tag constructs anything.

The parser is PyYAML's, with which Hydra reads the same files: others differ on `{Adam:{eps: 0}}`.
Its constructor is not used, since that forgets lines and keeps the last of two equal keys.
"""

import json
import os
import re
from typing import Any

import yaml

from optzero.config import limits
from optzero.config.document import Document, Keys
from optzero.core.errors import ConfigError, Fault

_MEANINGS = {None: ("null", "~", ""), True: ("true", "yes", "on"), False: ("false", "no", "off")}
_WORDS = {
    spelt: meaning
    for meaning, words in _MEANINGS.items()
    for word in words
    for spelt in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99})")
_FLOAT = re.compile(r"[-+]?(?=.*[.eE])([0-9](_?[0-9])*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_TAGS = {"", "str", "int", "float", "bool", "null", "seq", "map", "python/tuple"}
_SLIPS = {
    "[^#'\"]*\u00a0": "this line has a no-break space (U+00A0). Use ordinary spaces.",
    r"\s*//": "a comment starts with #, and not with //.",
    "```": "this is Markdown's fence around a config. Remove it.",
}


def read_file(path: str | os.PathLike[str]) -> Document:
    """The config in a file. Raises ConfigError, with the line, if it cannot be read."""
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            content = file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError([Fault((), f"cannot be read: {cause}.", name)]) from None
    if len(content) > limits.FILE_BYTES:
        message = f"is over the limit of {limits.FILE_BYTES:,} bytes. Is it a config?"
        raise ConfigError([Fault((), message, name)])
    # Bytes of another encoding do no harm in a comment, and are refused anywhere else.
    document = read_text(content.decode(json.detect_encoding(content), "replace"), name)
    if document.data is None:
        message = "the file is empty. A config needs a chain or a preset, such as `chain: [Adam]`."
        raise ConfigError([Fault((), message, name, 1)])
    return document


def read_text(text: str, file: str | None = None) -> Document:
    """The value that a text holds. `file` is its name in errors."""
    if text.lstrip().startswith(("{", "[")):
        text = text.replace("\t", " ")  # JSON may be indented with tabs.
    try:
        return _Reader(text, file).document()
    except yaml.YAMLError as error:
        raise ConfigError([_syntax_fault(error, text, file)]) from None


def _scalar(text: str) -> Any:
    """An unquoted value, read as Hydra reads it, but with no octal or base-60 numbers."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else text


def _syntax_fault(error: Any, text: str, file: str | None) -> Fault:
    if isinstance(error, yaml.reader.ReaderError):
        message = f"the control character U+{error.character:04X} is not allowed. Is this text?"
        return Fault((), message, file, text.count("\n", 0, error.position) + 1)
    mark, opened = error.problem_mark, error.context_mark
    if text[mark.index : mark.index + 1] == "\t":
        return Fault((), "YAML does not allow a tab here. Use spaces.", file, mark.line + 1)
    # The parser notices these some lines late, and blames something else.
    for number, line in enumerate(text.splitlines()[: mark.line + 1], 1):
        for pattern, cause in _SLIPS.items():
            if re.match(pattern, line):
                return Fault((), cause, file, number)
    context = f", {error.context} on line {opened.line + 1}" if error.context and opened else ""
    hint = " Put a glob in quotes." if "alias" in (error.context or "") else ""
    return Fault((), f"not valid YAML: {error.problem}{context}.{hint}", file, mark.line + 1)


class _Reader(yaml.BaseLoader):
    """Has PyYAML compose a tree of nodes, within the limits, and makes a document of it."""

    def __init__(self, text: str, file: str | None) -> None:
        super().__init__(text)
        self._file, self._depth, self._values = file, 0, 0
        self._lines: dict[Keys, int] = {}
        self._blanks: set[Keys] = set()
        self._duplicates: dict[Fault, None] = {}

    def document(self: Any) -> Document:
        data = None
        try:
            while self.check_node():
                start, lines, tree = self.peek_event(), dict(self._lines), self.get_node()
                self._values = 0  # They are counted again, with aliases expanded.
                if (found := self._value(tree, ())) is None:
                    self._lines = lines  # As after a closing `---`.
                elif data is None:
                    data = found
                else:
                    raise self._error(start, "a second document starts here. Keep one config.")
        except ConfigError:
            raise
        except (ValueError, OverflowError) as error:  # An escape that is no character.
            raise yaml.MarkedYAMLError(problem=str(error), problem_mark=self.get_mark()) from None
        if self._duplicates:
            raise ConfigError(self._duplicates)
        return Document(data, self._file, self._lines, blanks=frozenset(self._blanks))

    def resolve(self, *_: Any) -> str:
        """Guesses no tag: `_scalar` reads what has none."""
        return ""

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts values as they come, so that a runaway file is refused before its end."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._count(event, (), self._depth, values=index is not None)  # Keys do not count.
        anchor = event.anchor
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(anchor, None)  # YAML lets an anchor be defined again.
        elif getattr(self.anchors.get(anchor), "end_mark", None) is None:
            message = f"*{anchor} needs an anchor &{anchor} that ends before it."
            raise self._error(event, f"{message} Put a glob in quotes.")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _value(self, node: Any, path: Keys) -> Any:
        self._count(node, path, len(path))
        self._lines.setdefault(path, node.start_mark.line + 1)
        if (tag := node.tag.removeprefix("tag:yaml.org,2002:")) not in _TAGS:
            message = f"the tag {tag} is not supported: a config is plain data."
            raise self._error(node, message, path)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            pairs = self._pairs(node, path, len(path)).items()
            self._lines |= {(*path, name): key.start_mark.line + 1 for name, (key, _) in pairs}
            return {name: self._value(value, (*path, name)) for name, (_, value) in pairs}
        if tag == "str" or (node.style and not tag):
            return self._text(node, path)
        self._blanks |= set() if node.value else {path}
        return _scalar(self._text(node, path))

    def _pairs(self, node: Any, path: Keys, depth: int) -> dict[str, tuple[Any, Any]]:
        """A mapping's key and value nodes by name: its own, and then those that `<<` merges in."""
        own: dict[str, tuple[Any, Any]] = {}
        sources: list[Any] = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a name, not a list or mapping.", path)
            if (name := self._text(key, path)) != name.lstrip() and not key.style:
                message = f"indented with U+{ord(name[0]):04X}. Use ordinary spaces."
                raise self._error(key, message, path)
            if name == "<<":
                sources += value.value if isinstance(value, yaml.SequenceNode) else [value]
            elif own.setdefault(name, (key, value))[0] is not key:
                first, line = (each.start_mark.line + 1 for each in (own[name][0], key))
                message = f"this key is given twice, here and on line {first}. Keep one."
                self._duplicates[Fault((*path, name), message, self._file, line)] = None
        for source in sources:
            if not isinstance(source, yaml.MappingNode):
                message = "<< merges a mapping or a list of them, such as `<<: *base`."
                raise self._error(source, message, path)
            self._count(source, path, depth)
            merged = self._pairs(source, path, depth + 1)
            own |= {name: pair for name, pair in merged.items() if name not in own}
        return own

    def _text(self, node: Any, path: Keys) -> str:
        if "\ufffd" in node.value:
            message = "this is not UTF-8 or UTF-16 text. Save the file as UTF-8."
            raise self._error(node, message, path)
        return str(node.value)

    def _count(self, place: Any, path: Keys, depth: int, values: int = 1) -> None:
        self._values += values
        if excess := limits.excess(self._values, depth):
            raise self._error(place, excess, path)

    def _error(self, place: Any, message: str, path: Keys = ()) -> ConfigError:
        return ConfigError([Fault(path[:8], message, self._file, place.start_mark.line + 1)])
