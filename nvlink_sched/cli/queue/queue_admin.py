"""``queue show``, ``purge`` and ``release``; ``job hold``, ``release`` and ``prioritize``."""

from __future__ import annotations

import argparse
from typing import Any

from nvlink_sched.cli import base
from nvlink_sched.cli.common import queue_commands
from nvlink_sched.cli.common.arguments import DURATION
from nvlink_sched.model.holds import Hold, Kind

_SHOWN = (
    *("place", "id", "name", "project", "state", "flavor", "count", "gpus", "priority"),
    *("reason", "submitted_at", "estimated_start", "stops_at", "fair_share", "kept_hosts"),
    "user",
)


class Show(base.Lister):
    """Show every project's jobs in their order, and what is held for them.

    For an administrator. fair_share is below 1 for a project that has had more
    than its share.
    """

    example = "queue show"

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.queue.client import Client, by_place

        cloud = self.connect()
        queue = Client(cloud)
        status, jobs = queue.status(), by_place(queue.jobs(all_projects="true"))
        names_of = queue_commands.owner_names(cloud, jobs)
        if status.decided_at:
            self.note(f"Last decision at {status.decided_at:%F %T} UTC, by {status.decider}.")
        else:
            self.note("The queue has not decided yet. See its log.")
        for held in status.held:
            self.note(f"Held ({held.kind}): {held.model} {held.idle} idle, {held.fenced} fenced.")
        for each in status.failing_cleanups:
            self.note(
                f"Not given back ({each.problem}): the GPUs of server {each.server_id}, "
                f"of job {each.job_id}, since {each.since:%F %T} UTC."
            )
        rows = []
        for job in jobs:
            factor = status.fair_share.get(job.project_id) if job.place else None
            fields = {
                **queue_commands.plain(job),
                **names_of(job),
                "fair_share": factor and round(factor, 4),
                "kept_hosts": status.kept_hosts.get(job.id, []),
            }
            rows.append([fields[name] for name in _SHOWN])
        return _SHOWN, rows


class Purge(base.ShowOne):
    """Delete the records of jobs and reservations that have long been over.

    The ledger, fair share and the metrics stay as they are. A job that still has
    servers is kept, so that its owner can resume it or tidy up.
    """

    example = """
        queue purge --older-than 90d
        queue purge --older-than 90d --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--older-than", required=True, help="how long ago they ended, such as 90d", **DURATION
        )
        parser.add_argument("--apply", action="store_true", help="without this, only count them")

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.queue import schema

        request = schema.Purge(older_than_s=args.older_than, apply=args.apply)
        counts = queue_commands.client(self).purge(request)
        if not request.apply:
            self.note("Nothing is deleted yet. Add --apply.")
        return queue_commands.shown(counts)


class Release(base.Lister):
    """Release every GPU that the queue holds.

    It talks to Placement alone, so it works while the queue is down. A queue that
    runs takes its holds again. No server is touched.
    """

    example = """
        queue release
        queue release --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--defrag", action="store_true", help="defrag's holds instead")
        parser.add_argument("--apply", action="store_true", help="without this, only show them")

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import calls, holds, read_placement

        def chosen(hold: Hold) -> bool:
            return hold.kind is Kind.DEFRAG if args.defrag else hold.kind.is_the_queues

        cloud = self.connect()
        rows = [
            (
                host.name,
                hold.kind.value,
                [d.address for d in host.devices if host.inventory.hold_on(d.id) == hold],
            )
            for host in read_placement.hosts(calls.Calls(cloud))
            for hold in filter(chosen, host.inventory.all_holds)
        ]
        rows.sort()
        if args.apply:
            holds.release(cloud, chosen)
        elif rows:
            self.note("These are held. Add --apply to release them.")
        return ("host", "held_for", "devices"), rows


class _ChangeJob(base.ShowOne):
    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("job", metavar="JOB", help="its id, or its name in any project")

    def change(self, args: argparse.Namespace, **fields: Any) -> Any:
        from nvlink_sched.queue import schema

        queue = queue_commands.client(self)
        job = queue.job(args.job, all_projects="true")
        return queue_commands.shown(queue.change(job.id, schema.JobChange(**fields)))


class HoldJob(_ChangeJob):
    """Keep a waiting job from starting until `job release`. Exits 1 if it does not wait."""

    example = "job hold train"

    def take_action(self, args: argparse.Namespace) -> Any:
        return self.change(args, held=True)


class ReleaseJob(_ChangeJob):
    """Let a held job go on waiting for its turn. It keeps its age."""

    example = "job release train"

    def take_action(self, args: argparse.Namespace) -> Any:
        return self.change(args, held=False)


class PrioritizeJob(_ChangeJob):
    """Move a waiting job to another class. Exits 1 if it does not wait."""

    example = "job prioritize train --priority high"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "--priority", choices=("low", "normal", "high"), required=True, help="its new class"
        )

    def take_action(self, args: argparse.Namespace) -> Any:
        return self.change(args, priority=args.priority)
