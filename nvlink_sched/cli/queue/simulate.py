"""``queue simulate``."""

from __future__ import annotations

import argparse
import re
import time
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, snapshots
from nvlink_sched.cli.common.arguments import COUNT, DURATION, NAME_LIST, REPEATED
from nvlink_sched.files import atomic
from nvlink_sched.files.text import quote
from nvlink_sched.topology import examples
from nvlink_sched.topology import file as topology_file

if TYPE_CHECKING:
    from nvlink_sched.queue.policy.settings import Project
    from nvlink_sched.queue.simulate.cluster import Cluster, Hardware
    from nvlink_sched.queue.simulate.entries import Entry
    from nvlink_sched.queue.simulate.trace import Trace
    from nvlink_sched.queue.simulate.trace_formats import Column

_POLICIES = ("retry", "fifo", "fifo-backfill", "queue")


class _Inputs(NamedTuple):
    trace: Trace
    hosts: Mapping[str, Hardware]
    teams: Mapping[str, Project]


def _limits(text: str) -> tuple[float, float] | str:
    if text in ("none", "round"):
        return text
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,3})?)-([0-9]{1,3}(?:\.[0-9]{1,3})?)", text)
    if not match or not 1 <= float(match[1]) <= float(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not none, round, or a range such as 1-3")
    return float(match[1]), float(match[2])


def _part(text: str) -> float:
    match = re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,9})(%?)", text.strip())
    if not match or (part := float(match[1]) / (100 if match[2] else 1)) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1, such as 0.3 or 30%")
    return part


def _weight(text: str) -> tuple[str, float]:
    team, number = arguments.pair(text)
    return team, arguments.number(number)


def _count(text: str) -> tuple[str, int]:
    name, number = arguments.pair(text)
    return name, arguments.count(number)


def _columns(pairs: Sequence[str]) -> dict[str, Column]:
    from nvlink_sched.queue.simulate.trace_formats import FIELDS, Column

    found = {}
    for each in pairs:
        match = re.fullmatch(
            r"(\w+) *= *(.+?)(?: *\* *([0-9]{1,9}(?:\.[0-9]{1,9})?))?", each.lower()
        )
        if not match or match[1] not in FIELDS:
            raise exceptions.Error(
                f"--map: {quote(each)} is not FIELD=COLUMN. The fields are {', '.join(FIELDS)}."
            )
        found[match[1]] = Column(match[2], float(match[3] or 1))
    return found


class Simulate(base.Lister):
    """Replay jobs through the queue's policy, to compare policies or to plan a purchase.

    TRACE is the output of `sacct -P`, SWF, or CSV with the columns arrival_s,
    duration_s and gpus. With --hosts or --snapshot it needs no cloud. --history
    replays the queue's own jobs, and needs an administrator. With --add or
    --remove, the jobs run on the fleet as it is and as it would be.
    """

    audience = base.Audience.NO_CLOUD
    example = """
        queue simulate jobs.csv --hosts 96
        queue simulate jobs.csv --hosts 80 --limits none --policy retry,queue
        queue simulate jobs.csv --hosts 16 --share vision=3 --by team
        queue simulate pods.csv --hosts 8 --map arrival_s=created,end_s=deleted,gpus=num_gpu
        queue simulate --history 30d --add h100=4 --by size --chart waits.svg
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument_group("the jobs").add_argument
        add("trace", metavar="TRACE", nargs="?")
        add("--history", help="instead of TRACE, the queue's jobs of so long", **DURATION)
        add("--map", metavar="FIELD=COLUMN,...", help="of a CSV; COLUMN*60 scales", **NAME_LIST)
        add(
            "--limits",
            metavar="LOW-HIGH",
            type=_limits,
            default=(1, 3),
            help="a job without limit_s gets this many times its length, or none, or its team's "
            "round limit (default: 1-3)",
        )
        add("--preemptible", metavar="SHARE", type=_part, help="of the jobs, such as 0.3")
        add("--seed", type=arguments.whole, default=1, help="for those two (default: 1)")
        add("--share", metavar="TEAM=N", type=_weight, help="a weight (default: 1)", **REPEATED)
        add("--any-model", action="store_true", help="let every job run on any GPU model")

        add = parser.add_argument_group("the fleet, by default the cloud's").add_argument
        add("--hosts", help="so many of one kind", **COUNT)
        add("--topology", metavar="FILE", help="kinds; --hosts takes the first (default: HGX H100)")
        add("--snapshot", metavar="FILE", help="the hosts of this file from `snapshot save`")
        kinds: dict[str, Any] = {"metavar": "KIND=N", "type": _count, **REPEATED}
        add("--add", help="hosts of a kind, of a GPU model, or like a named host", **kinds)
        add("--remove", help="likewise", **kinds)

        add = parser.add_argument_group("the result").add_argument
        add(
            "--policy",
            metavar="NAME,...",
            type=arguments.names,
            help=f"of {', '.join(_POLICIES)} (default: all, or queue with --add or --remove)",
        )
        by = ("policy", "team", "project", "size")
        add("--by", choices=by, default="policy", help="a row for each; a team is a project")
        add("--chart", metavar="FILE", help="also draw the waits by size and project, as SVG")

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.queue.simulate import chart, cluster, policies, replay, summary

        compares = bool(args.add or args.remove)
        chosen = dict.fromkeys(args.policy or (["queue"] if compares else _POLICIES))
        if unknown := chosen.keys() - set(_POLICIES):
            raise exceptions.Error(
                f"There is no policy {min(unknown)}. Use {', '.join(_POLICIES)}."
            )
        if args.chart and not args.chart.lower().endswith(".svg"):
            raise exceptions.Error("The chart is SVG. Give --chart a name that ends in .svg.")
        topology = topology_file.load(args.topology) if args.topology else examples.hgx()
        kinds = {kind.name: cluster.hardware_of(kind) for kind in topology.kinds}
        inputs = self._read(args, next(iter(kinds.values())))
        fleets = {"current": cluster.Cluster(list(inputs.hosts.values()))}
        if compares:
            hosts = cluster.changed(inputs.hosts, kinds, args.add, args.remove)
            fleets["planned"] = cluster.Cluster(hosts)
        entries = self._entries(args, inputs.trace.entries, list(fleets.values()))
        teams = _with_weights(inputs.teams, dict(args.share), inputs.trace.entries)

        rows_of: Any = {"policy": summary.by_policy, "size": summary.by_size}
        rows, results = [], {}
        for name in chosen:
            for label, fleet in fleets.items():
                result = replay.Replay(fleet, policies.BY_NAME[name], teams).run(entries)
                if never := len(entries) - len(result.runs):
                    self.note(
                        f"Guarantees or caps keep {never} jobs off the {label} fleet for ever."
                    )
                results[f"{name}, {label} fleet of {len(fleet.hosts)} hosts"] = result
                for row in rows_of.get(args.by, summary.by_team)(name, result):
                    where = {"fleet": label, "hosts": len(fleet.hosts)} if compares else {}
                    rows.append({**where, **row._asdict()})
        if args.chart:
            atomic.write(args.chart, chart.svg(results))
        if compares and args.by != "policy":
            rows.sort(key=lambda row: (row["policy"], row["gpus" if args.by == "size" else "team"]))
        return list(rows[0] if rows else ()), [list(row.values()) for row in rows]

    def _read(self, args: argparse.Namespace, first_kind: Hardware) -> _Inputs:
        from nvlink_sched.fleet import snapshot_file
        from nvlink_sched.queue.simulate import cluster, trace

        if (args.trace is None) == (args.history is None):
            raise exceptions.Error("Give either TRACE or --history.")
        if args.hosts and args.snapshot:
            raise exceptions.Error("Give either --hosts or --snapshot.")
        if args.history is not None:
            inputs = self._read_history(args.history)
        else:
            inputs = _Inputs(trace.load(args.trace, _columns(args.map)), {}, {})
        for note in inputs.trace.notes:
            self.note(note)
        if args.hosts:
            cluster.check_size(args.hosts)
            return inputs._replace(hosts={f"host {n}": first_kind for n in range(args.hosts)})
        if args.snapshot:
            return inputs._replace(hosts=cluster.hosts_of(snapshot_file.load(args.snapshot)))
        if args.history is None:
            try:
                snapshot = snapshots.read_cloud(self, self.connect())
            except exceptions.Error as error:
                raise exceptions.Error(f"{error} Without a cloud, give --hosts.") from error
            return inputs._replace(hosts=cluster.hosts_of(snapshot))
        return inputs

    def _read_history(self, seconds: float) -> _Inputs:
        from nvlink_sched.fleet.fleet import Fleet
        from nvlink_sched.queue.client import Client
        from nvlink_sched.queue.simulate import cluster, own_history

        cloud = self.connect()
        queue, now = Client(cloud), time.time()
        jobs = list(queue.jobs(all="true", all_projects="true"))
        fleet = Fleet(snapshots.read_cloud(self, cloud))
        trace = own_history.trace_of(jobs, fleet, now - seconds, now)
        if not trace.entries:
            raise exceptions.Error(
                "No job that was submitted in that time has run. Give a longer one."
            )
        teams = own_history.teams_of(queue.shares(), fleet)
        return _Inputs(trace, cluster.hosts_of(fleet.snapshot), teams)

    def _entries(
        self, args: argparse.Namespace, given: list[Entry], fleets: Sequence[Cluster]
    ) -> list[Entry]:
        """The same jobs run on each fleet, or the waits could not be compared."""
        from nvlink_sched.queue.simulate import entries

        models = list(dict.fromkeys(model for fleet in fleets for model in fleet.models))
        if args.any_model:
            given = [e._replace(models=tuple(dict.fromkeys([*e.models, *models]))) for e in given]
        asked = {model for each in given for model in each.models or models}
        for model in set(fleets[-1].models) - set(fleets[0].models) - asked:
            self.note(f"No job asks for {model} GPUs. --any-model lets the jobs run on them.")
        possible = [each for each in given if all(fleet.needs(each) for fleet in fleets)]
        if not possible:
            hosts = min(len(fleet.hosts) for fleet in fleets)
            raise exceptions.DoesNotFit(f"No job of the trace fits {hosts} hosts.")
        if len(possible) < len(given):
            self.note(f"Left out, as too large for the fleet: {len(given) - len(possible)} jobs.")
        if args.limits == "round":
            possible = entries.with_round_limits(possible)
        elif args.limits != "none":
            possible = entries.with_random_limits(possible, args.limits, args.seed)
        if args.preemptible is not None:
            possible = entries.with_preemptible(possible, args.preemptible, args.seed)
        return possible


def _with_weights(
    teams: Mapping[str, Project], weights: Mapping[str, float], entries: Sequence[Entry]
) -> dict[str, Project]:
    from nvlink_sched.queue.policy.settings import Project

    if unknown := weights.keys() - {each.team for each in entries}:
        raise exceptions.Error(f"--share: the trace has no team {min(unknown)}.")
    changed = {team: teams.get(team, Project())._replace(weight=n) for team, n in weights.items()}
    return {**teams, **changed}
