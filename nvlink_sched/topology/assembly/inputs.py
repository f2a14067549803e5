"""Read the files and folders that an operator names, as kinds of host."""

from __future__ import annotations

import os
import re
from typing import Callable, Iterator, Sequence

from nvlink_sched import exceptions
from nvlink_sched.files import text, yamlfile
from nvlink_sched.model import topology as model
from nvlink_sched.topology import file, names, readers
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.assembly import assemble

_TOPOLOGY = re.compile(
    r"""(?m)^[ \t{]*["']?kinds["']?[ \t]*:|\A\s*\{[^\n]{0,40}"kinds"|^version ?:"""
)


def kinds(
    paths: Sequence[str],
    host: str | None,
    choices: assemble.Choices,
    warn: surveys.Warn,
    leave_out: Callable[[exceptions.Error], None] | None = None,
) -> list[model.HostKind]:
    """Loose files describe one host. A folder describes the host of that name, or has such folders.

    :param leave_out: is called with the error of each host's folder that cannot be read, provided
        that some other input can be read.
    """
    loose = [path for path in paths if not os.path.isdir(path)]
    folders = [folder for path in paths if os.path.isdir(path) for folder in _folders(path)]
    if host and len(folders) + bool(loose) > 1:
        raise exceptions.Error("--host names one host, and these inputs are of several.")
    found = _read(loose, host, choices, warn, skip_unknown=False)
    failures = []
    for folder, is_host in folders:
        try:
            found += _read_folder(folder, is_host, host, choices, warn)
        except exceptions.Error as error:
            if not (is_host and leave_out):
                raise
            failures.append(error)
    if failures and not found:
        raise failures[0]
    if leave_out:
        for failure in failures:
            leave_out(failure)
    if not found:
        raise exceptions.Error(
            f"Nothing there is a topology file or the output of {readers.FORMATS}."
        )
    if host and not any(host in kind.hosts for kind in found):
        raise exceptions.Error("--host does not change a topology file. Edit its hosts instead.")
    return found


def _entries(folder: str) -> list[str]:
    try:
        listed = sorted(os.listdir(folder))
    except OSError as error:
        raise exceptions.InputError.unreadable(folder, error) from error
    return [os.path.join(folder, name) for name in listed if not name.startswith((".", "__"))]


def _folders(path: str) -> Iterator[tuple[str, bool]]:
    inner = [entry for entry in _entries(path) if os.path.isdir(entry)]
    if any(map(os.path.isfile, _entries(path))) or not inner:
        yield path, not inner
    yield from ((folder, True) for folder in inner)


def _read_folder(
    folder: str, is_host: bool, host: str | None, choices: assemble.Choices, warn: surveys.Warn
) -> list[model.HostKind]:
    name = host or os.path.basename(os.path.abspath(folder))

    def warn_here(message: str) -> None:
        warn(message if message.startswith(folder) else f"{folder}: {message}")

    try:
        files = [entry for entry in _entries(folder) if os.path.isfile(entry)]
        found = _read(files, name, choices, warn_here, skip_unknown=True)
        if is_host and not found:
            raise exceptions.Error(f"no file here is the output of {readers.FORMATS}.")
        return found
    except exceptions.InputError:
        raise
    except exceptions.Error as error:
        raise exceptions.InputError(folder, None, str(error)) from error


def _read(
    paths: Sequence[str],
    host: str | None,
    choices: assemble.Choices,
    warn: surveys.Warn,
    skip_unknown: bool,
) -> list[model.HostKind]:
    found: list[model.HostKind] = []
    survey = surveys.Survey(warn)
    surveyed = False
    for path in paths:
        content = text.read(path)
        if _TOPOLOGY.search(content) or path.endswith((".yaml", ".yml")):
            if choices.whole_host or choices.model or choices.device_type or choices.nics:
                raise exceptions.InputError(
                    path,
                    None,
                    "--whole-host, --model, --device-type and --nics do not change a topology "
                    "file. Edit it instead.",
                )
            found += file.of_documents([yamlfile.parse(content, path)]).kinds
        elif readers.read(content, path, survey):
            surveyed = True
        elif skip_unknown:
            warn(f"{path}: skipped, as it is in no known format.")
        elif not content.strip():
            raise exceptions.InputError(path, None, "the file is empty. Did its command fail?")
        else:
            raise exceptions.InputError(
                path, None, f"neither a topology file nor the output of {readers.FORMATS}."
            )
    if surveyed:
        if host and not choices.groups_only:
            names.NAME.check("Host name", host)
        found.append(assemble.kind(survey, host, choices))
    return found
