"""What the queue's commands share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterable, TypeVar

from nvlink_sched import exceptions
from nvlink_sched.cli import base

if TYPE_CHECKING:
    from openstack.connection import Connection

    from nvlink_sched.queue import schema
    from nvlink_sched.queue.client import Client

T = TypeVar("T")
Names = Dict[str, str]

_UNITS = {
    "utilization": "%",
    "memory_mib": " MiB",
    "power_w": " W",
    "celsius": " C",
    "errors": " errors",
}
JOB_IS_OVER = ("ended", "failed", "cancelled")
ANSWER_S = 600
"""How long a command waits for the queue's next decisions."""


def client(command: base.Command) -> Client:
    from nvlink_sched.queue.client import Client

    return Client(command.connect())


def plain(record: Any) -> dict[str, Any]:
    """A record's fields as built-in types, with times as text."""
    import msgspec

    return dict(msgspec.to_builtins(record))


def owner_names(cloud: Connection, jobs: Iterable[schema.Job]) -> Callable[[schema.Job], Names]:
    """Gives the project and the user of each of some jobs: by name, or else by id."""
    from nvlink_sched.cloud import read_nova
    from nvlink_sched.cloud.calls import Calls

    projects = read_nova.project_names(cloud)
    users = read_nova.user_names(Calls(cloud), (job.user_id for job in jobs))
    return lambda job: {
        "project": projects.get(job.project_id, job.project_id),
        "user": users.get(job.user_id, job.user_id),
    }


def shown(record: Any) -> tuple[list[str], list[Any]]:
    fields = plain(record)
    return list(fields), list(fields.values())


def shown_job(job: schema.Job, formatter: str) -> tuple[list[str], list[Any]]:
    """People get the activity in words, with a line for each server."""
    fields = plain(job)
    if formatter not in ("json", "yaml"):
        fields["activity"] = "\n".join(f"{s.server_id}: {_in_words(s)}" for s in job.activity)
    return list(fields), list(fields.values())


def _in_words(server: schema.ServerActivity) -> str:
    gpus = (
        ", ".join(
            f"{gpu[name]:.0f}{unit}" for name, unit in _UNITS.items() if gpu[name] is not None
        )
        for gpu in map(plain, server.gpus)
    )
    return "; ".join(gpus) or "unknown"


def add_list_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="also those that are over")
    parser.add_argument("--all-projects", action="store_true", help="for an administrator")


def list_query(args: argparse.Namespace) -> dict[str, str | None]:
    return {name: "true" for name in ("all", "all_projects") if getattr(args, name)}


def until(
    command: base.Command,
    read: Callable[[], T],
    is_done: Callable[[T], bool],
    timeout_s: float = ANSWER_S,
) -> T:
    """Poll ``read`` until ``is_done``. A queue that is being restarted does not end the wait."""
    from nvlink_sched.operations import polling
    from nvlink_sched.queue.client import Unavailable

    is_away = False

    def probe() -> list[T]:
        nonlocal is_away
        try:
            found, is_away = read(), False
        except Unavailable as error:
            if not is_away:
                command.note(f"Still waiting. {error}")
            is_away = True
            return []
        return [found] if is_done(found) else []

    if answer := polling.until(probe, timeout_s):
        return answer[0]
    raise exceptions.Error(
        f"The queue has not done this within {timeout_s:g} s, but still may. See its log."
    )
