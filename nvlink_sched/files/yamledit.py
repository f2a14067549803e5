"""Add to and take from a YAML document's lists and mappings, and leave all other text as it is.

A library that loads and dumps a document would reflow lines that a person has laid out. The caller
reads the result back, since no edit of text can foresee every way to write YAML.
"""

from __future__ import annotations

import itertools
import re
import textwrap
from typing import Any, Collection, Sequence, Union

import yaml

Path = Sequence[Union[str, int]]
"""Keys and positions, from the top of the document."""

_WIDTH = 96


class Document:
    def __init__(self, text: str) -> None:
        self._read(text if text.endswith("\n") else f"{text}\n")

    def _read(self, text: str) -> None:
        self.text = text
        self._root = yaml.compose(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in text.split("\n"))]

    def _find(self, path: Path) -> Any:
        node = self._root
        for step in path:
            if isinstance(node, yaml.SequenceNode):
                node = node.value[int(step)]
            elif isinstance(node, yaml.MappingNode):
                node = next((value for key, value in node.value if key.value == step), None)
            else:
                return None
        return node

    def _at(self, mark: Any) -> int:
        return int(self._starts[mark.line] + mark.column)

    def _end(self, node: Any) -> Any:
        """The end of a node's last value. A block's own end mark is where the next node begins."""
        while isinstance(node, yaml.CollectionNode) and not node.flow_style:
            node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        return node.end_mark

    def _splice(self, start: int, end: int, new: str) -> None:
        self._read(self.text[:start] + new + self.text[end:])

    def set(self, path: Path, value: str) -> None:
        node = self._find(path)
        self._splice(self._at(node.start_mark), self._at(node.end_mark), value)

    def extend(self, path: Path, values: Sequence[str]) -> None:
        """Add to a list, which is made where it is missing. Values are written as they are."""
        node = self._find(path)
        if not isinstance(node, yaml.SequenceNode):
            self._make(path, "[]")
            node = self._find(path)
        if node.flow_style:
            self._add_inline(node, ", ".join(values))
        else:
            self.add_lines(path, [f"- {value}" for value in values])

    def add_lines(self, path: Path, lines: Sequence[str]) -> None:
        """Add lines at the end of a list or a mapping that is written in block style."""
        node = self._find(path)
        at, indent = self._starts[self._end(node).line + 1], " " * node.start_mark.column
        self._splice(at, at, "".join(f"{indent}{line}\n" for line in lines))

    def _make(self, path: Path, empty: str) -> None:
        node, parent = self._find(path), self._find(path[:-1])
        if node is not None:  # A key without a value.
            self.set(path, f" {empty}")
        elif not isinstance(parent, yaml.MappingNode):
            self._make(path[:-1], "{}")
            self._make(path, empty)
        elif parent.flow_style:
            self._add_inline(parent, f'"{path[-1]}": {empty}')
        else:
            self.add_lines(path[:-1], [f"{_key(str(path[-1]))}: {empty}"])

    def _add_inline(self, node: Any, entries: str) -> None:
        if not node.value:
            at, column, before = self._at(node.end_mark) - 1, node.end_mark.column, ""
        else:
            last = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
            at, column, before = self._at(last.end_mark), last.end_mark.column, ", "
        indent = " " * (node.start_mark.column + 1)
        wrapper = textwrap.TextWrapper(_WIDTH, "." * column, indent, break_long_words=False)
        wrapper.break_on_hyphens = False
        self._splice(at, at, wrapper.fill(before + entries)[column:])

    def remove(self, path: Path, names: Collection[str | int]) -> None:
        """Remove entries from a list, by value or position, or from a mapping, by key."""
        node, text = self._find(path), self.text
        is_mapping = isinstance(node, yaml.MappingNode)
        for position, entry in reversed(list(enumerate(node.value))):
            first, last = entry if is_mapping else (entry, entry)
            if position not in names and not (
                isinstance(first.value, str) and first.value in names
            ):
                continue
            if not node.flow_style:
                end = self._starts[self._end(last).line + 1]
                text = text[: self._starts[first.start_mark.line]] + text[end:]
                continue
            before, after = text[: self._at(first.start_mark)], text[self._at(last.end_mark) :]
            if comma := re.match(r"[ \t]*,[ \t]*", after):
                text = before + after[comma.end() :]
            elif before.rstrip(" ").endswith(","):
                text = before.rstrip(" ")[:-1] + after
            else:
                text = before + after
        self._read(text)


def _key(name: str) -> str:
    """A key, quoted where other YAML readers would take it for a number."""
    return name if name[0].isalpha() else f'"{name}"'
