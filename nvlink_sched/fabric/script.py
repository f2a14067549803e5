"""The script in libvirt's hook folder. It contains its settings, so it needs no other file."""

from __future__ import annotations

import os
import re
import shlex

from nvlink_sched import exceptions
from nvlink_sched.fabric import settings, state
from nvlink_sched.files import atomic

_MARK = "# Written by `nvlink-sched fabric install`. Run that again to change it."

# The shell filters the calls, so that a broken Python cannot hurt a guest without passthrough
# devices, or a reconnect.
_TEMPLATE = """\
#!/bin/sh
{mark}
settings={settings}
python={python}
definitions={definitions}
claims={claims}

run() {{ printf '%s\\n' "$xml" | "$python" -I -m nvlink_sched.fabric.hook "$1" "$settings"; }}

case $2 in
    prepare | started) xml=$(cat) || exit 1 ;;
    # Nova unplugs the GPUs of a guest that it suspends. Its definition still has them.
    restore) xml=$(cat "$definitions/$1.xml" 2>/dev/null) ;;
    release)
        xml=$(cat)
        uuid=${{xml#*<uuid>}}
        grep -qsiF -e "${{uuid%%<*}}" "$claims" && run release
        exit 0
        ;;
    *) exit 0 ;;
esac
case $xml in
    *"<hostdev"*) run "$2" ;;
esac
"""


def write(path: str, host: settings.Settings, python: str) -> None:
    if os.path.lexists(path):
        _text(path)
    text = _TEMPLATE.format(
        mark=_MARK,
        settings=shlex.quote(settings.dumps(host)),
        python=shlex.quote(python),
        definitions=shlex.quote(host.libvirt_config_dir),
        claims=shlex.quote(os.path.join(host.state_dir, state.FILE)),
    )
    try:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    except OSError as error:
        raise exceptions.Error(f"{path}: cannot write: {error.strerror}.") from error
    atomic.write(path, text, 0o755)


def read(path: str) -> settings.Settings:
    line = re.search("^settings=(.*)$", _text(path), re.MULTILINE)
    try:
        (stored,) = shlex.split(line[1] if line else "")
    except ValueError:
        stored = ""
    return settings.loads(stored)


def remove(path: str) -> bool:
    """Says whether there was a hook to remove."""
    if not os.path.lexists(path):
        return False
    _text(path)
    try:
        os.unlink(path)
    except OSError as error:
        raise exceptions.Error(f"{path}: cannot remove: {error.strerror}.") from error
    return True


def _text(path: str) -> str:
    """The script at ``path``, which must be ours."""
    try:
        with open(path, encoding="utf-8", errors="replace") as stream:
            text = stream.read(1 << 20)
    except FileNotFoundError:
        problem = "no hook here. Run `nvlink-sched fabric install`, or name it with --hook."
        raise exceptions.InputError(path, None, problem) from None
    except OSError as error:
        raise exceptions.InputError.unreadable(path, error) from error
    if _MARK not in text.splitlines():
        problem = "is not the hook of nvlink-sched, and is left alone. Name another --hook."
        raise exceptions.InputError(path, None, problem)
    return text
