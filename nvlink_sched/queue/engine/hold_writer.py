"""Write what the scheduler reads: the queue's holds, and the tags that open them to moves."""

from __future__ import annotations

import contextlib
import math
from typing import Iterable, Mapping, Sequence
from urllib import parse

from openstack import exceptions as sdk

from nvlink_sched.cloud import holds as cloud_holds
from nvlink_sched.cloud import writes
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.model import holds, traits
from nvlink_sched.model.holds import Hold
from nvlink_sched.queue.engine.context import Context, surviving
from nvlink_sched.queue.engine.snapshot import QueueSnapshot
from nvlink_sched.queue.store.records import Devices, JobRecord, Phase, ReservationRecord


class Holds:
    """The holds that the queue wants. Writing them also removes any that a crash left behind."""

    def __init__(self) -> None:
        self.by_host: dict[str, dict[str, Hold]] = {}
        """The holds by host id, and then by provider."""
        self._after_occupants: dict[str, dict[str, Hold]] = {}
        """Likewise, the holds that close no slice until their occupant has left."""
        self.unwritten: set[str] = set()
        """The ids of the hosts whose traits could not be changed."""

    def add(self, hold: Hold, devices: Devices, occupants: Mapping[str, str] | None = None) -> None:
        """A device has one hold, and the first hold to be added counts.

        :param occupants: by slice, the id of the hold's owner's server that uses the slice now.
        """
        for host, ids in devices.items():
            for provider in ids:
                if server := (occupants or {}).get(provider):
                    later = hold._replace(occupant=holds.tag(server))
                    self._after_occupants.setdefault(host, {}).setdefault(provider, later)
                else:
                    self.by_host.setdefault(host, {}).setdefault(provider, hold)

    def _traits(self, host: str) -> set[str]:
        return {
            trait
            for own in (self.by_host.get(host, {}), self._after_occupants.get(host, {}))
            for hold in set(own.values())
            for trait in hold.traits(provider for provider in own if own[provider] == hold)
        }

    def write(self, context: Context, snapshot: Snapshot) -> None:
        changes = []
        for host in snapshot.hosts:
            wanted, has = self._traits(host.id), set(_of_the_queue(host.traits))
            if wanted != has:
                changes.append((host.id, wanted - has, has - wanted))
        for host_id, add, remove in sorted(changes, key=lambda change: not change[1]):
            context.check_lease()
            self.unwritten.add(host_id)
            with surviving(f"The holds of host {host_id} are unchanged"):
                cloud_holds.change(context.logins.own, host_id, add, remove)
                self.unwritten.remove(host_id)

    def sweep(self, context: Context) -> None:
        """Remove lapsed holds and traits that no host has, which no read of the fleet shows."""
        context.check_lease()
        wanted = {
            name for host in {*self.by_host, *self._after_occupants} for name in self._traits(host)
        }
        unwanted = set(_of_the_queue(cloud_holds.names(context.logins.own))) - wanted
        cloud_holds.remove(context.logins.own, unwanted)
        cloud_holds.release(context.logins.own, lambda _: False)


def _of_the_queue(names: Iterable[str]) -> Iterable[str]:
    for name in names:
        parsed = holds.parse(name) if name.startswith(traits.HOLD) else None
        if parsed and parsed[0].kind.is_the_queues:
            yield name


def write_move_tags(
    context: Context,
    queue: QueueSnapshot,
    jobs: Iterable[JobRecord],
    reservations: Sequence[ReservationRecord],
) -> None:
    """Tag the servers that may be moved onto reserved GPUs: see ``holds.keys_for_move``.

    Such tags are removed from all other servers, so a tenant gains nothing by setting one.
    """
    wanted: dict[str, set[str]] = {}
    if reservations:
        for job in jobs:
            if job.phase is Phase.RUNNING:
                ends = queue.ends(job, job.progress.running_since)
                known = math.ceil(ends) if math.isfinite(ends) else None
                tags = holds.move_tags(known, job.terms.reservation_id)
                wanted.update(dict.fromkeys(job.progress.servers, tags))
            # A server that is evacuated after its job has stopped is shelved where it lands.
            wanted.update(dict.fromkeys(job.progress.cleanups, holds.move_tags(0, None)))

    for server_id in context.retagged.keys() - queue.view.snapshot.server_by_id.keys():
        del context.retagged[server_id]
    for server in queue.view.snapshot.servers:
        has, wants = holds.move_tags_among(server.tags), wanted.get(server.id, set())
        # A large cloud's read can repeat a server's old record, with the tags that it had then.
        if (written := context.retagged.get(server.id)) and written[0] is server:
            has = written[1]
        else:
            context.retagged.pop(server.id, None)
        if has != wants and server.takes_metadata:
            with surviving(f"The tags of server {server.id} are unchanged"):
                context.check_lease()
                for tag in has - wants:
                    _send_tag(context, "DELETE", server.id, tag)
                for tag in wants - has:
                    _send_tag(context, "PUT", server.id, tag)
                context.retagged[server.id] = server, frozenset(wants)


def _send_tag(context: Context, method: str, server_id: str, tag: str) -> None:
    path = f"/servers/{server_id}/tags/{parse.quote(tag, safe='')}"
    # The server may have been deleted or shelved since it was read.
    with contextlib.suppress(sdk.NotFoundException, sdk.ConflictException):
        writes.send(context.logins.own, "compute", method, path)
