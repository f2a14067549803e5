"""Find a project by what a person typed."""

from __future__ import annotations

from typing import Mapping

from nvlink_sched import exceptions


def id_of(names: Mapping[str, str], given: str) -> str:
    """The id of the project given by id or name. ``names`` maps project ids to names."""
    if given in names:
        return given
    # Keystone does not tell names apart by case.
    found = sorted(key for key, name in names.items() if name.lower() == given.lower())
    if len(found) > 1:
        raise exceptions.Error(
            f"Several domains have a project named {given}. Give its id: {', '.join(found)}."
        )
    if not found:
        raise exceptions.Error(f"There is no project {given}. 'openstack project list' names them.")
    return found[0]
