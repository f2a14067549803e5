"""Keep the servers of one job in one multi-node NVLink domain."""

from __future__ import annotations

import re
from typing import Iterable, Sequence

from nova import exception
from nova.compute import task_states

from nvlink_sched.model import refusals, specs
from nvlink_sched.model.jobs import CliqueRule
from nvlink_sched.nova_common import cells, jobs
from nvlink_sched.nova_common.types import RequestSpec
from nvlink_sched.scheduler.constraints import moves
from nvlink_sched.scheduler.placement import client


class CliqueJob:
    """The servers that must share a clique: a server group, or else one multi-create."""

    def __init__(
        self,
        placement: client.Placement,
        spec: RequestSpec,
        servers: Sequence[str],
        move: moves.MovingServer | None,
    ) -> None:
        self._placement = placement
        self._context = placement.context
        self._group = spec.instance_group
        self._servers = set(servers)
        self._move = move
        self._evacuating = bool(move and move.server.task_state == task_states.REBUILDING)
        # Nova repeats a server's hints in its moves, by when the job may have shrunk.
        self._stated_size = _stated_size(spec) if self._group and not move else None
        self._down: frozenset[str] | None = None
        self._provider_facts: dict[str, object] = {}
        self._own: list[jobs.Holding] = []
        if move:
            self._servers.add(move.server.uuid)
            self._own = self._holdings(self._servers)[0].get(move.server.uuid, [])

    def rule(self) -> CliqueRule:
        """Which cliques the request may take, as the job stands now.

        It joins the job's other servers, which also lets a move mend a job that is split. Without
        any, a moving server stays in its clique, and a new one chooses for the whole job.
        """
        others, members = self._others()
        if occupied := self._cliques_of(others) or self._cliques_of(others, self._own):
            return CliqueRule(occupied)
        if self._evacuating:
            home = frozenset(each.clique for each in self._own)
            return CliqueRule(job_size=1 + len(others), home=home)
        if self._stated_size:
            return CliqueRule(job_size=self._stated_size)
        more_may_follow = bool(self._group or members) and len(self._servers) == 1
        return CliqueRule(roomiest=more_may_follow)

    def cliques(self) -> set[str]:
        """Where the job's other servers are, by their allocations."""
        return self._cliques_of(self._others()[0])

    def _cliques_of(
        self, others: dict[str, list[jobs.Holding]], own: list[jobs.Holding] | None = None
    ) -> set[str]:
        """The cliques of ``others``, or of ``own`` where that is given.

        An evacuated server keeps its GPUs on the host that is down. Those do not count once some
        of the job runs elsewhere, or is about to.
        """
        of_others = [each for held in others.values() for each in held]
        asked, of_job = of_others if own is None else own, [*of_others, *self._own]
        is_split = len({each.clique for each in of_job}) > 1
        if self._evacuating or (is_split and {each.host for each in of_job} - self._hosts_down):
            asked = [each for each in asked if each.host not in self._hosts_down]
        return {each.clique for each in asked}

    @property
    def _hosts_down(self) -> frozenset[str]:
        # Before Python 3.12, `cached_property` would make all jobs wait for one's silent cell.
        if self._down is None:
            self._down = frozenset(cells.ask_all(self._context, cells.hosts_down).found)
        return self._down

    def _others(self) -> tuple[dict[str, list[jobs.Holding]], set[str]]:
        """What each other member that is placed holds, and the ids of all other members."""
        listed = cells.Answers([], complete=True)
        if self._group:
            # The spec's list is as old as the request, and members may be racing.
            listed.found.extend(jobs.group_members(self._context, self._group.uuid))
        elif self._move:
            listed = jobs.created_with(self._context, self._move.server)
        members = set(listed.found) - self._servers
        held, complete = self._holdings(members)
        if not (held or self._own or (listed.complete and complete)):
            raise jobs.CellDown("a cell did not say where the job's servers are")
        return held, members

    def _holdings(self, servers: set[str]) -> tuple[dict[str, list[jobs.Holding]], bool]:
        """What each server holds, and whether every cell that has one of the servers answered."""
        if not servers:
            return {}, True
        moving = jobs.migrations_of(self._context, servers)
        consumers = {server: server for server in servers}
        consumers.update((each.uuid, each.instance_uuid) for each in moving.found)

        def get(path: str) -> object:
            if path not in self._provider_facts:
                self._provider_facts[path] = self._placement.get(path, client.CONSUMER_VERSION)
            return self._provider_facts[path]

        found: dict[str, list[jobs.Holding]] = {}
        for consumer, server in consumers.items():
            for each in jobs.holdings(self._placement.allocations(consumer), get):
                found.setdefault(server, []).append(each)
        return found, moving.complete


def _stated_size(spec: RequestSpec) -> int | None:
    hints = (spec.scheduler_hints if "scheduler_hints" in spec else None) or {}
    values: Iterable[str] = hints.get(specs.JOB_SIZE_HINT, ())
    if not values:
        return None
    if not re.fullmatch("[1-9][0-9]{0,4}", written := ",".join(values).strip()):
        raise exception.NoValidHost(reason=refusals.BAD_JOB_SIZE)
    return int(written)
