"""Names that Nova rewrites, or passes on for Placement to reject."""

from __future__ import annotations

import re
from typing import Iterator

from nvlink_sched.doctor.evidence import Finding
from nvlink_sched.novaconf import devicespec
from nvlink_sched.novaconf.entries import Entry

_VALID = re.compile("CUSTOM_[A-Z0-9_]{1,248}")


def check(entry: Entry) -> Iterator[Finding]:
    for key in ("traits", "resource_class"):
        written = entry.fields.get(key, "")
        names = written.split(",") if written and key == "traits" else filter(None, [written])
        mended, problems = [], []
        for name in names:
            becomes = next(iter(devicespec.traits({"traits": name.replace(",", "_")})), "CUSTOM_")
            shown = f"{entry.say(name)!r} in {key}"
            if not (becomes in devicespec.STANDARD_TRAITS or _VALID.fullmatch(becomes)):
                problems.append(f"Placement rejects the name {shown}.")
            elif name != name.strip():
                problems.append(f"The space makes {shown} into {entry.say(becomes)}.")
            mended.append(re.sub("[^A-Za-z0-9_]+", "_", name.strip()))
        if problems:
            remedy = entry.line(**{key: ",".join(filter(None, mended))})
            yield Finding("name-spelling", entry.where, problems[0], remedy)
