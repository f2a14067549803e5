"""nova.conf as oslo.config reads it, with the file and line of every value."""

from __future__ import annotations

import dataclasses
import glob
import json
import os
import re
from typing import Any, Iterator

from oslo_config import iniparser, types

from nvlink_sched import exceptions
from nvlink_sched.files import text as textfile

# The pattern of oslo.config's templates, once `\$` has become `$$`.
_REFERENCE = re.compile(r"(?i)\$(?:(\$)|([_a-z][._a-z0-9]*)|\{([_a-z][._a-z0-9]*)\})")
_MAX_VALUE = 1 << 20
_MAX_REFERENCE_DEPTH = 8


@dataclasses.dataclass(frozen=True)
class Setting:
    """One assignment."""

    path: str
    line: int
    section: str
    """Lower case, except ``DEFAULT``."""
    key: str
    raw: str
    """The value before ``$`` substitution. Use this when writing the setting back."""
    value: str
    """What Nova sees. A reference to an option that no file sets stays as written."""

    @property
    def where(self) -> str:
        return f"{self.path}:{self.line}"

    def error(self, problem: str) -> exceptions.InputError:
        return exceptions.InputError(self.path, self.line, problem)

    def as_list(self) -> list[str]:
        return list(self._convert(types.List(), "a comma-separated list"))

    def as_bool(self) -> bool:
        return bool(self._convert(types.Boolean(), "true or false"))

    def as_json(self) -> Any:
        return self._convert(json.loads, "JSON")

    def _convert(self, convert: Any, description: str) -> Any:
        try:
            return convert(self.value)
        except (ValueError, RecursionError) as error:
            raise self.error(f"{self.key} must be {description}. Nova rejects it too.") from error


@dataclasses.dataclass(frozen=True)
class NovaConf:
    """The files of one service, in the order that it reads them."""

    files: tuple[tuple[Setting, ...], ...] = ()

    @property
    def settings(self) -> list[Setting]:
        return [setting for file in self.files for setting in file]

    def all(self, section: str, key: str, *deprecated: tuple[str, str]) -> list[Setting]:
        """The values of a repeatable option, in Nova's order: in a file, old names come first."""
        wanted = [(section, key), *deprecated]
        return [
            setting
            for file in self.files
            for name in reversed(wanted)
            for setting in file
            if (setting.section, setting.key) == name
        ]

    def last(self, section: str, key: str, *deprecated: tuple[str, str]) -> Setting | None:
        """The assignment that wins for an option with one value."""
        found = self.all(section, key, *deprecated)
        return found[-1] if found else None

    def aliases(self) -> list[Setting]:
        return self.all("pci", "alias", ("DEFAULT", "pci_alias"))

    def device_specs(self) -> list[Setting]:
        """In the order that Nova tries them. The first that matches a device wins."""
        return self.all(
            "pci",
            "device_spec",
            ("pci", "passthrough_whitelist"),
            ("DEFAULT", "pci_passthrough_whitelist"),
        )


def read(*paths: str | os.PathLike[str]) -> NovaConf:
    """Later files override earlier ones. A directory stands for its ``*.conf``, sorted."""
    files: list[str] = []
    for path in map(str, paths):
        inside = os.path.join(glob.escape(path), "*.conf")
        files += sorted(glob.glob(inside)) if os.path.isdir(path) else [path]
    return _substituted([_Parser(path).settings(textfile.read(path)) for path in files])


def parse(text: str) -> NovaConf:
    return _substituted([_Parser("nova.conf").settings(text)])


class _Parser(iniparser.BaseParser):
    def __init__(self, path: str) -> None:
        self._path = path
        self._section: str | None = None
        self._start = 0
        self._found: list[Setting] = []

    def settings(self, text: str) -> list[Setting]:
        try:
            self.parse(self._lines(text))
        except iniparser.ParseError as error:
            # Without the line's text, which may be a password.
            raise exceptions.InputError(
                self._path, error.lineno, f"{error.msg}. Nova cannot read this file either."
            ) from None
        return self._found

    def _lines(self, text: str) -> Iterator[str]:
        # The parser reports an assignment only on seeing what follows it.
        for number, line in enumerate(text.split("\n"), 1):
            yield line
            if line and not line.startswith((" ", "\t")):
                self._start = number

    def new_section(self, section: str) -> None:
        self._section = section if section == "DEFAULT" else section.lower()

    def assignment(self, key: str, value: list[str]) -> None:
        if self._section is None:
            raise iniparser.ParseError("An option stands before any [section]", self._start, "")
        raw = "\n".join(value)
        setting = Setting(self._path, self._start, self._section, key=key, raw=raw, value=raw)
        self._found.append(setting)


def _substituted(files: list[list[Setting]]) -> NovaConf:
    latest = {(each.section, each.key): each for file in files for each in file}
    known: dict[Setting, str] = {}

    def value(setting: Setting, depth: int) -> str:
        room = _MAX_VALUE

        def replace(match: re.Match[str]) -> str:
            nonlocal room
            if match[1]:
                return "$"
            group, dot, key = (match[2] or match[3]).rpartition(".")
            sections = [group] if dot else [setting.section, "DEFAULT"]
            target = next((latest[s, key] for s in sections if (s, key) in latest), None)
            if target is None:
                return match[0]
            found = value(target, depth + 1) if depth < _MAX_REFERENCE_DEPTH else None
            if found is None or (room := room - len(found)) < 0:
                raise setting.error("its $ references go in a circle or grow without bound.")
            return found

        if setting not in known:
            known[setting] = _REFERENCE.sub(replace, setting.raw.replace("\\$", "$$"))
        return known[setting]

    return NovaConf(
        tuple(
            tuple(dataclasses.replace(each, value=value(each, 0)) for each in file)
            for file in files
        )
    )
