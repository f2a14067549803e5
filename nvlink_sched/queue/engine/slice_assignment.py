"""Keep the queue's promises on a GPU whose slices Placement only counts.

The queue promises a job or a reservation certain slices. Which server has which is our own choice
(see ``fleet.slice_units``), so each cycle assigns slices to servers in line with those promises.
"""

from __future__ import annotations

from typing import Iterable, Sequence

from nvlink_sched.fleet import slice_units
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import Devices, JobRecord, ReservationRecord
from nvlink_sched.queue.watcher import View


def arranged(
    view: View, jobs: Sequence[JobRecord], reservations: Sequence[ReservationRecord]
) -> View:
    """The view with each job's servers on its promised slices, and other servers kept off those."""
    booked = {
        each.id: _ids(each.devices) for each in reservations if each.phase in records.LIVE_BOOKINGS
    }
    kept = set().union(*booked.values())
    own: dict[str, set[str]] = {}
    for job in jobs:
        attempt = job.progress.attempt if job.phase in records.STARTING else None
        promised = _ids(attempt.devices) if attempt else booked.get(job.terms.reservation_id or "")
        if promised:
            own.update(dict.fromkeys(job.all_servers, promised))
            kept |= promised
    snapshot = slice_units.assign_slices(view.snapshot, own, kept) if kept else view.snapshot
    return view if snapshot is view.snapshot else View(snapshot, view.skip_aggregates, view.began)


def occupants(snapshot: Snapshot, owners: Iterable[JobRecord]) -> dict[str, str]:
    """By slice, the id of the server that uses it, for the servers of these jobs.

    An ordinary hold on a slice that the hold's owner already uses would close a second slice.
    """
    return {
        gpu.id: server
        for job in owners
        for server in job.all_servers
        for _, gpu in snapshot.held(server)
        if slice_units.is_one_of_several(snapshot, gpu.id)
    }


def _ids(devices: Devices) -> set[str]:
    return {each for ids in devices.values() for each in ids}
