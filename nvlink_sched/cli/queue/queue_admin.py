"""``queue show``, ``release`` and ``simulate``."""

from __future__ import annotations

import argparse
import re
from typing import Any

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, queue_commands
from nvlink_sched.cli.common.arguments import COUNT, DURATION, REPEATED
from nvlink_sched.model.holds import Hold, Kind
from nvlink_sched.topology import examples
from nvlink_sched.topology import file as topology_file

_POLICIES = ("retry", "fifo", "fifo-backfill", "queue")
_MOST_HOSTS = 10_000
_SHOWN = (
    *("place", "id", "name", "project", "state", "flavor", "count", "gpus", "priority"),
    *("reason", "submitted_at", "estimated_start", "stops_at", "fair_share", "kept_hosts"),
)


class Show(base.Lister):
    """Show every project's jobs in their order, and what is held for them.

    For an administrator. fair_share is below 1 for a project that has had more
    than its share.
    """

    example = "queue show"

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import read_nova
        from nvlink_sched.queue.client import Client, by_place

        cloud = self.connect()
        queue = Client(cloud)
        status, names = queue.status(), read_nova.project_names(cloud)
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
        for job in by_place(queue.jobs(all_projects="true")):
            factor = status.fair_share.get(job.project_id) if job.place else None
            fields = {
                **queue_commands.plain(job),
                "project": names.get(job.project_id, job.project_id),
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
            return bool((hold.kind is Kind.DEFRAG) == args.defrag)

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


def _factors(text: str) -> tuple[float, float] | None:
    if text == "none":
        return None
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,3})?)-([0-9]{1,3}(?:\.[0-9]{1,3})?)", text)
    if not match or not 1 <= float(match[1]) <= float(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not none, or a range from 1 such as 1-3")
    return float(match[1]), float(match[2])


def _share(text: str) -> tuple[str, float]:
    team, number = arguments.pair(text)
    return team, arguments.count(number)


class Simulate(base.Lister):
    """Replay a trace through the queue's policy, and through simpler ones.

    TRACE is CSV with the columns arrival_s, duration_s and gpus, and optionally team
    and limit_s. A server takes two minutes to boot. A job gets the smallest group
    that is enough, or several of the largest. It needs no cloud.
    """

    audience = base.Audience.NO_CLOUD
    example = """
        queue simulate jobs.csv --hosts 96
        queue simulate jobs.csv --hosts 80 --limits none --policy retry,queue
        queue simulate jobs.csv --hosts 16 --share vision=3 --by team
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("trace", metavar="TRACE")
        add("--hosts", required=True, help="all of one kind", **COUNT)
        add("--topology", metavar="FILE", help="its first kind is that one (default: HGX H100)")
        add(
            "--policy",
            metavar="NAME,...",
            type=arguments.names,
            default=_POLICIES,
            help=f"of {', '.join(_POLICIES)} (default: all)",
        )
        add(
            "--limits",
            metavar="LOW-HIGH",
            type=_factors,
            default=(1, 3),
            help="a job without limit_s gets this many times its length, or none (default: 1-3)",
        )
        add("--seed", type=arguments.whole, default=1, help="for those limits (default: 1)")
        add("--share", metavar="TEAM=N", type=_share, help="default: 1", **REPEATED)
        add("--by", choices=("policy", "team"), default="policy", help="a row for each")

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.queue.simulate import policies, replay, summary, trace

        if unknown := set(args.policy) - set(_POLICIES):
            raise exceptions.Error(
                f"There is no policy {min(unknown)}. Use {', '.join(_POLICIES)}."
            )
        if args.hosts > _MOST_HOSTS:
            raise exceptions.Error(f"--hosts can be {_MOST_HOSTS} at most.")
        topology = topology_file.load(args.topology) if args.topology else examples.hgx()
        cluster = replay.Cluster(topology.kinds[0], args.hosts)
        entries = trace.load(args.trace)
        if unknown_teams := dict(args.share).keys() - {each.team for each in entries}:
            raise exceptions.Error(f"--share: the trace has no team {min(unknown_teams)}.")
        possible = [each for each in entries if cluster.need(each.gpus)]
        if not possible:
            raise exceptions.DoesNotFit(f"No job of the trace fits {args.hosts} hosts.")
        if len(possible) < len(entries):
            self.note(f"Left out, as too large for the fleet: {len(entries) - len(possible)} jobs.")
        if args.limits:
            possible = replay.with_limits(possible, args.limits, args.seed)

        rows: list[Any] = []
        for name in args.policy:
            result = replay.Replay(cluster, policies.BY_NAME[name], dict(args.share)).run(possible)
            if args.by == "team":
                rows += summary.by_team(name, result)
            else:
                rows.append(summary.of(name, result))
        return (summary.TeamRow if args.by == "team" else summary.PolicyRow)._fields, rows
