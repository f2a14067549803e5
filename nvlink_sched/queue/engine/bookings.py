"""Accept a reservation only if it can be kept, and keep it as hosts come and go.

A new reservation first gets devices and their holds. It is accepted in the next cycle, if no launch
has taken those devices meanwhile.
"""

from __future__ import annotations

from typing import Sequence

import msgspec

from nvlink_sched.queue import job_needs
from nvlink_sched.queue.engine.context import LOG, Context
from nvlink_sched.queue.engine.snapshot import QueueSnapshot
from nvlink_sched.queue.policy import guarantees, needs, reservations
from nvlink_sched.queue.policy.settings import PolicySettings
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import Booking, Devices, JobRecord, ReservationRecord

_NO_ROOM = (
    "Too few GPUs are sure to be free for all of that time. A server without a time limit is only "
    "counted on to leave if it is preemptible. Maintenance also takes GPUs. Try a later time or "
    "fewer servers."
)
_AT_RISK = (
    "At risk: some of its GPUs are out of service, due for maintenance or late, and no others are "
    "sure to be free."
)


class Bookings:
    def __init__(
        self,
        context: Context,
        policy: PolicySettings,
        snapshot: QueueSnapshot,
        live: Sequence[ReservationRecord],
    ) -> None:
        self._context, self._policy, self._snapshot = context, policy, snapshot
        self._fleet, self._now = snapshot.view.fleet, snapshot.state.now
        self._all = live

    @property
    def live(self) -> list[ReservationRecord]:
        return [each for each in self._all if each.phase in records.LIVE_BOOKINGS]

    def keep(self, jobs: Sequence[JobRecord]) -> None:
        """Before the decision: end the reservations that are over, and promise the rest devices."""
        used = {job.terms.reservation_id for job in jobs if not job.wants_cancel}
        grace = self._context.settings.reservation_grace_seconds
        for each in self._all:
            if each.wants_cancel:
                self._update(each, phase=Booking.CANCELLED, message="")
            elif self._now >= each.ends_at:
                self._update(each, phase=Booking.ENDED, message="")
            elif each.id in used and self._now >= each.starts_at:
                self._update(each, is_used=True)
            elif not each.is_used and self._now > max(each.starts_at, each.submitted_at) + grace:
                self._update(each, phase=Booking.EXPIRED, message="No job was submitted to it.")
        placed = [each for each in self.live if each.devices]
        for each in placed:
            self._promise(each)
        for each in placed:
            self._check(each)

    def _check(self, booking: ReservationRecord) -> None:
        devices = self._find(booking)
        if devices == booking.devices:
            is_safe = booking.phase is Booking.BOOKED or self._snapshot.has_holds(devices or {})
            self._update(booking, phase=Booking.BOOKED if is_safe else booking.phase, message="")
        elif devices:
            self._update(booking, devices=devices, message="")
            self._promise(booking)
        elif booking.phase is Booking.PENDING:
            self._update(booking, phase=Booking.REFUSED, message=_NO_ROOM)
            self._snapshot.state.withdraw(booking.id)
        else:
            self._update(booking, message=_AT_RISK)

    def place_new(self) -> None:
        """After the decision, so that a booking takes nothing that is kept for the first job."""
        for each in self.live:
            if not each.devices:
                if devices := self._find(each):
                    self._update(each, devices=devices)
                    self._promise(each)
                else:
                    self._update(each, phase=Booking.REFUSED, message=_NO_ROOM)

    def _find(self, booking: ReservationRecord) -> Devices | None:
        need = job_needs.job_need(self._fleet, booking.ask, booking.ask.flavors[0])
        if not need.demand.gpus:
            return None
        own = frozenset([guarantees.owner(booking.project_id)])
        slots = reservations.find(
            self._snapshot.state,
            need._replace(reservation=booking.id, keys=own),
            max(booking.starts_at, self._now),
            booking.ends_at,
            self._snapshot.masks(booking.devices),
            self._policy,
        )
        return self._snapshot.devices(needs.masks(slots)) if slots else None

    def _promise(self, booking: ReservationRecord) -> None:
        snapshot, start, end = self._snapshot, booking.starts_at, booking.ends_at
        snapshot.state.withdraw(booking.id)
        masks = snapshot.masks(booking.devices)
        snapshot.state.add_promise(
            reservations.promise(masks, start, end, booking.id, self._policy)
        )

    def _update(self, booking: ReservationRecord, **fields: object) -> None:
        if msgspec.structs.replace(booking, **fields) != booking:
            for name, value in fields.items():
                setattr(booking, name, value)
            with self._context.writing() as connection:
                rows.RESERVATIONS.save(connection, booking)
            LOG.info("Reservation %s is %s. %s", booking.id, booking.phase.value, booking.message)
