"""Which held devices a request may take: see ``model.holds``."""

from __future__ import annotations

from typing import NamedTuple

from nvlink_sched.model import holds, specs
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.nova_common.types import RequestSpec
from nvlink_sched.scheduler.constraints import moves


class HoldAccess(NamedTuple):
    keys: frozenset[str] = frozenset()
    only_held: bool = False
    """The request may take no GPUs but those held for it, as with a queue-only flavor."""
    move_tags: frozenset[str] = frozenset()
    """The tags of a job's server that is being moved. They can open reservations to the server."""

    @property
    def is_ordinary(self) -> bool:
        """Whether the request sees the fleet as most requests do, and so can use the cache."""
        return not (self.keys or self.only_held or self.move_tags)

    def applied_to(self, inventory: HostInventory) -> HostInventory:
        """A host as the request sees it."""
        return inventory.opened_for_move(self.move_tags).opened(self.keys, self.only_held)


def of(spec: RequestSpec, move: moves.MovingServer | None) -> HoldAccess:
    # Nova repeats a server's hints in its moves. A server that only changes hosts needs no turn
    # in the queue, and must not take what is held for the rest of its job.
    flavor = spec.flavor.flavorid
    if move and not move.is_unshelve and move.server.flavor.flavorid == flavor:
        return HoldAccess(move_tags=holds.move_tags_among(each.tag for each in move.server.tags))
    hints = (spec.scheduler_hints if "scheduler_hints" in spec else None) or {}
    keys = {holds.key_for_hint(spec.project_id, each) for each in hints.get(specs.HOLD_HINT, ())}
    only_held = specs.is_queue_only(spec.flavor.extra_specs)
    if keys or only_held:
        keys |= keys_without_hint(spec)
    return HoldAccess(frozenset(keys), only_held)


def keys_without_hint(spec: RequestSpec) -> frozenset[str]:
    is_queue_only = specs.is_queue_only(spec.flavor.extra_specs)
    return holds.keys_without_hint(spec.project_id, spec.flavor.flavorid, is_queue_only)
