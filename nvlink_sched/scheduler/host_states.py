"""Load the states of a few hosts. Nova's own way reads the service of every host in the cloud."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Collection, Iterable, Sequence

from nova import context as nova_context
from nova import exception, objects
from oslo_log import log as logging

from nvlink_sched.nova_common import reads
from nvlink_sched.nova_common.types import Cell, Context, HostManager, HostState, RequestSpec
from nvlink_sched.scheduler import seam
from nvlink_sched.scheduler.placement import claim_lock

LOG = logging.getLogger(__name__)

_MOST_ONE_BY_ONE = 100


class HostStateLoader:
    """For one request, which waits only once for a cell that is silent."""

    def __init__(self, host_manager: HostManager, context: Context) -> None:
        self._host_manager = host_manager
        self._context = context.elevated()
        self._silent: set[str] = set()
        self._unused: dict[str, HostState] = {}

    def put_back(self, states: Iterable[HostState]) -> None:
        """Keep states that nothing has changed, so that the next attempt need not load them."""
        self._unused.update((str(state.uuid), state) for state in states)

    def load(
        self, roots: Sequence[str], spec: RequestSpec, in_cells: Collection[str] | None = None
    ) -> list[HostState]:
        """Hosts in cells that are down, or that the request may not go to, are left out."""
        kept = [self._unused.pop(root) for root in roots if root in self._unused]
        unknown = list(set(roots) - {state.uuid for state in kept})
        kept = [state for state in kept if in_cells is None or state.cell_uuid in in_cells]
        return kept + (self._read(unknown, spec, in_cells) if unknown else [])

    def _read(
        self, roots: Sequence[str], spec: RequestSpec, in_cells: Collection[str] | None
    ) -> list[HostState]:
        def records(cells: Iterable[Cell]) -> tuple[dict[str, Any], dict[str, Any]]:
            asked = [cell for cell in cells if in_cells is None or cell.uuid in in_cells]
            found = self._ask(asked, _nodes_and_services, roots)
            services = {each.host: each for _, in_cell in found.values() for each in in_cell}
            return {cell: nodes for cell, (nodes, _) in found.items()}, services

        return seam.host_states(self._host_manager, self._context, spec, records)

    def roots_of(self, names: Sequence[str]) -> set[str]:
        """The root providers of some hosts."""
        found = self._ask(self._host_manager.enabled_cells, _roots, names)
        return {root for in_cell in found.values() for root in in_cell}

    def roots_of_small_cell(self, cell_id: str) -> list[str] | None:
        """The root providers of all hosts of a cell; None if it has more than a few."""
        cells = (cell for cell in self._host_manager.enabled_cells if cell.uuid == cell_id)
        found = self._ask(cells, _first_roots, reads.FEW_HOSTS + 1).get(cell_id)
        return found if found is not None and len(found) <= reads.FEW_HOSTS else None

    def _ask(
        self, cells: Iterable[Cell], question: Callable[..., object], about: object
    ) -> dict[str, Any]:
        asked = [cell for cell in cells if cell.uuid not in self._silent]
        answers = nova_context.scatter_gather_cells(
            self._context, asked, nova_context.CELL_TIMEOUT, question, about
        )
        claim_lock.reacquire()
        for cell, answer in answers.items():
            if nova_context.is_cell_failure_sentinel(answer):
                LOG.warning("Cell %s did not answer, so its hosts are left out.", cell)
                self._silent.add(cell)
        return {cell: answer for cell, answer in answers.items() if cell not in self._silent}


def _nodes_and_services(in_cell: Context, roots: Sequence[str]) -> tuple[list[Any], list[Any]]:
    nodes = list(objects.ComputeNodeList.get_all_by_uuids(in_cell, roots))
    if len(nodes) > _MOST_ONE_BY_ONE:
        return nodes, list(objects.ServiceList.get_by_binary(in_cell, "nova-compute", True))
    services = []
    for name in {node.host for node in nodes}:
        with contextlib.suppress(exception.ComputeHostNotFound):
            services.append(objects.Service.get_by_compute_host(in_cell, name))
    return nodes, services


def _first_roots(in_cell: Context, count: int) -> list[str]:
    return [node.uuid for node in objects.ComputeNodeList.get_by_pagination(in_cell, limit=count)]


def _roots(in_cell: Context, names: Sequence[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        with contextlib.suppress(exception.ComputeHostNotFound):
            found += (node.uuid for node in objects.ComputeNodeList.get_all_by_host(in_cell, name))
    return found
