"""YAML in which every value knows its line, and none is converted behind the reader's back.

fields = yamlfile.load(path).fields(required=["version"], optional=["names"])
version = fields["version"].integer(minimum=1)
names = [node.text() for node in fields["names"].items()] if "names" in fields else []
"""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
from typing import Any, Collection, Iterator

import yaml

from nvlink_sched import exceptions
from nvlink_sched.files import text as textfile

MAX_BYTES = 2 << 20
MAX_DEPTH = 20
MAX_VALUES = 100_000

_RESOLVER: Any = yaml.resolver.Resolver()
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclasses.dataclass(frozen=True)
class Node:
    """A value. Each accessor returns it as one type, or raises ``InputError`` at its line."""

    source: str
    line: int
    label: str
    """The key that the value stands under, for messages."""
    value: str | list[Node] | dict[str, Node]
    plain: bool = False
    """Written without quotes."""
    key_line: int | None = None

    def error(self, problem: str) -> exceptions.InputError:
        return exceptions.InputError(self.source, self.line, problem)

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")

    def mapping(self) -> dict[str, Node]:
        """A mapping with any keys. A null counts as an empty mapping."""
        if isinstance(self.value, dict):
            return self.value
        if self.is_null:
            return {}
        raise self._expected("a mapping (key: value)")

    def fields(
        self, required: Collection[str] = (), optional: Collection[str] = ()
    ) -> dict[str, Node]:
        """A mapping with known keys. Keys that were left empty are left out."""
        known = [*required, *optional]
        for key, node in self.mapping().items():
            if key not in known:
                close = difflib.get_close_matches(key[:100].lower(), known, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"Use {', '.join(known)}."
                raise exceptions.InputError(
                    self.source, node.key_line, f"unknown key {textfile.quote(key)}. {hint}"
                )
        found = {key: node for key, node in self.mapping().items() if not node.is_null}
        for key in required:
            if key not in found:
                raise self.error(f"{self.label} has no {key}. Add it.")
        return found

    def items(self) -> list[Node]:
        if isinstance(self.value, list):
            return self.value
        if self.is_null:
            return []
        raise self._expected("a list, such as [a, b]")

    def text(self) -> str:
        """A single value as it was written: ``010`` and ``no`` stay text."""
        if not isinstance(self.value, str) or self.is_null:
            raise self._expected("a single value")
        return self.value

    def string(self) -> str:
        """As ``text``, but refuses what other YAML readers would take for a number."""
        value = self.text()
        tag = _RESOLVER.resolve(yaml.ScalarNode, value, (self.plain, False))
        if tag.endswith((":int", ":float")):
            raise self.error(
                f"YAML reads the unquoted {self.label} {value[:60]} as a number. "
                f'Write "{value[:60]}".'
            )
        return value

    def matching(self, pattern: str, description: str) -> str:
        if not re.fullmatch(pattern, self.text()):
            raise self._expected(description)
        return self.text()

    def integer(self, minimum: int = 0, maximum: int = 2**31 - 1) -> int:
        description = f"a whole number from {minimum} to {maximum}"
        # No leading zero: YAML 1.1 reads 010 as eight, and YAML 1.2 as ten.
        number = int(self.matching("0|-?[1-9][0-9]{0,18}", description))
        if not minimum <= number <= maximum:
            raise self._expected(description)
        return number

    def boolean(self) -> bool:
        if self.text().lower() not in _TRUTH:
            raise self._expected("true or false")
        return _TRUTH[self.text().lower()]

    def _expected(self, description: str) -> exceptions.InputError:
        if isinstance(self.value, str):
            found = "empty" if self.is_null else textfile.quote(self.value)
        else:
            found = "a list" if isinstance(self.value, list) else "a mapping"
        return self.error(f"{self.label} must be {description}, but is {found}.")


def load(path: str | os.PathLike[str]) -> Node:
    return parse(textfile.read(path, MAX_BYTES), str(path))


def unpasted(text: str) -> str:
    """A code fence from a wiki or a chat becomes an empty line, which keeps the line numbers."""
    return re.sub(r"(?m)^```\w*[ \t]*$", "", text).replace("\u00a0", " ")


def parse(text: str, source: str) -> Node:
    """The one document in ``text``; ``source`` names it in messages."""
    text = unpasted(text)
    try:
        events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return _Builder(events, source).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        tabbed = line and re.match(r" *\t", "".join(text.split("\n")[line - 1 : line]))
        remedy = (
            "Indent with spaces, not tabs." if tabbed else "Check indents, quotes and brackets."
        )
        raise exceptions.InputError(source, line, f"not YAML: {error.problem}. {remedy}") from error
    except yaml.YAMLError as error:
        control = re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)
        line = text.count("\n", 0, control.start()) + 1 if control else None
        raise exceptions.InputError(
            source, line, "not YAML: it holds a control character. Remove it."
        ) from error


class _Builder:
    """Builds from the parser's events, so that a limit stops the reading at once."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._values = 0

    def document(self) -> Node:
        root = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, "the file", 0)
                if root is not None and not node.is_null:
                    raise node.error("a second YAML document starts here. Give it its own file.")
                root = root if node.is_null else node
        if root is None:
            raise exceptions.InputError(self._source, None, "the file is empty.")
        return root

    def _node(self, event: Any, label: str, depth: int, key_line: int | None = None) -> Node:
        node = Node(self._source, event.start_mark.line + 1, label, "", key_line=key_line)
        self._values += 1
        if self._values > MAX_VALUES:
            raise node.error(f"more than the limit of {MAX_VALUES} values. Split the file.")
        if depth > MAX_DEPTH:
            raise node.error(f"nested deeper than the limit of {MAX_DEPTH} levels.")
        if isinstance(event, yaml.AliasEvent):
            raise node.error("YAML aliases (*name) are not read. Write the value out.")
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise node.error("YAML tags (!name) are not read. Remove the tag.")
        if isinstance(event, yaml.ScalarEvent):
            plain = not event.style and event.tag is None
            return dataclasses.replace(node, value=event.value, plain=plain)
        if isinstance(event, yaml.SequenceStartEvent):
            items = [self._node(e, f"an entry of {label}", depth + 1) for e in self._children()]
            return dataclasses.replace(node, value=items)
        return dataclasses.replace(node, value=self._pairs(depth + 1))

    def _pairs(self, depth: int) -> dict[str, Node]:
        pairs: dict[str, Node] = {}
        for event in self._children():
            key = self._node(event, "a key", depth)
            name = key.text()
            if name in pairs:
                raise key.error(
                    f"duplicate key {textfile.quote(name)}, first on line "
                    f"{pairs[name].key_line}. Keep one."
                )
            label = name if re.fullmatch(r"[\w:.-]{1,60}", name) else textfile.quote(name)
            pairs[name] = self._node(next(self._events), label, depth, key.line)
        return pairs

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event
