"""Call the queue's API. This needs none of the service's own libraries."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import re
from typing import Any, Iterable, Iterator, TypeVar
from urllib import parse

import msgspec
from keystoneauth1 import exceptions as keystone
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection, writes
from nvlink_sched.files.text import quote
from nvlink_sched.fleet.queue_state import QueueState
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.operations import jobs
from nvlink_sched.queue import schema, sweeps

T = TypeVar("T")
Named = TypeVar("Named", schema.Job, schema.Reservation)

_UUID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
OVER = ("ended", "failed", "cancelled", "refused", "expired")
VIEW_TIMEOUT_S = 10
"""How long a view of the cloud waits for the queue before it goes on without."""


class NoQueue(exceptions.Error):
    """The cloud's catalog has no queue."""


class Unavailable(exceptions.Error):
    """The queue did not answer, so a change may or may not have been made."""


class Forbidden(exceptions.Error):
    """The queue's policy does not allow the call."""


_ERRORS = {403: Forbidden, 409: exceptions.DoesNotFit}


def new_job(servers: jobs.Job, flavors: list[str], **terms: Any) -> schema.NewJob:
    """Build a request for ``Client.submit``. ``terms`` are further fields of ``schema.NewJob``."""
    return schema.NewJob(
        name=servers.name,
        trust_id="",
        flavors=flavors,
        image=servers.image or None,
        count=servers.count,
        networks=None if servers.networks is None else list(servers.networks),
        key_name=servers.key_name,
        security_groups=list(servers.security_groups),
        server_group=servers.server_group,
        availability_zone=servers.zone,
        user_data=servers.user_data,
        config_drive=servers.config_drive,
        metadata=dict(servers.metadata),
        volume_gib=servers.volume_gib,
        segment_size=servers.segment_size,
        start_timeout_s=servers.timeout_s,
        **terms,
    )


def period(
    start: datetime.datetime, length_s: float
) -> tuple[datetime.datetime, datetime.datetime]:
    """A reservation's start and end in UTC, so that a change of local clocks keeps its length."""
    try:
        start = start.astimezone(datetime.timezone.utc)
        return start, start + datetime.timedelta(seconds=length_s)
    except OverflowError:
        raise exceptions.Error("That reservation would end after the year 9999.") from None


def by_place(listed: Iterable[schema.Job]) -> list[schema.Job]:
    """The waiting jobs in the order of the queue, and then the other jobs."""
    return sorted(listed, key=lambda job: (job.place is None, job.place or 0))


class Client:
    def __init__(self, cloud: Connection, timeout_s: float | None = None) -> None:
        """:param timeout_s: for each call, in place of the connection's."""
        self._cloud = cloud
        self._timeout: dict[str, Any] = {"timeout": timeout_s} if timeout_s else {}
        auth: Any = cloud.session.auth
        self._access = auth.get_access(cloud.session)
        wanted = cloud.config.get_interface("compute") or "public"
        # The install guide gives the queue only a public endpoint.
        interfaces = [wanted, "public"] if isinstance(wanted, str) else [*wanted, "public"]
        try:
            url = self._access.service_catalog.url_for(
                service_type=schema.SERVICE_TYPE,
                interface=list(dict.fromkeys(interfaces)),
                region_name=cloud.config.get_region_name("compute") or None,
            )
        except keystone.CatalogException:
            raise NoQueue(
                "This cloud has no queue. Use 'launch', or ask your administrator."
            ) from None
        self._url = re.sub("(/v1)?/*$", "", url, count=1) + "/v1"

    def call(
        self, method: str, path: str, kind: type[T], body: Any = None, **query: str | None
    ) -> T:
        """:raises exceptions.DoesNotFit: where the queue's answer is no."""
        given = parse.urlencode({key: value for key, value in query.items() if value is not None})
        try:
            response = self._cloud.session.request(
                f"{self._url}{path}?{given}" if given else f"{self._url}{path}",
                method,
                data=None if body is None else msgspec.json.encode(body),
                headers={"Content-Type": "application/json"},
                raise_exc=False,
                **self._timeout,
            )
        except keystone.ConnectionError as error:
            raise Unavailable(f"The queue does not answer. {connection.describe(error)}") from error
        try:
            if response.ok:
                return msgspec.json.decode(response.content, type=kind)
            message = msgspec.json.decode(response.content, type=schema.Failure).error.message
        except msgspec.DecodeError:
            message = f"The queue's endpoint answered HTTP {response.status_code}, and not as it."
        if response.ok or response.status_code >= 500:
            raise Unavailable(message)
        raise _ERRORS.get(response.status_code, exceptions.Error)(message)

    def submit(self, job: schema.NewJob) -> schema.Job:
        """Submit a job, with a new trust in place of its ``trust_id``."""
        return self._send_with_trust("/jobs", job)

    def resume(self, job_id: str, time_limit_s: float | None = None) -> schema.Job:
        request = schema.Resumption(trust_id="", time_limit_s=time_limit_s)
        return self._send_with_trust(f"/jobs/{job_id}/resume", request)

    def _send_with_trust(self, path: str, body: schema.NewJob | schema.Resumption) -> schema.Job:
        if self._has_application_credential:
            body = msgspec.structs.replace(body, trust_id=self._standing_trust())
            return self.call("POST", path, schema.Job, body)
        trust_id = self._make_trust(self.info(), schema.TRUST_MARK)
        body = msgspec.structs.replace(body, trust_id=trust_id)
        try:
            return self.call("POST", path, schema.Job, body)
        except Unavailable as error:
            # If the job was not stored, the queue deletes the unused trust later.
            raise Unavailable(f"{error} See 'job list' before you try again.") from error
        except exceptions.Error:
            with contextlib.suppress(sdk.SDKException, keystone.ClientException):
                writes.send(self._cloud, "identity", "DELETE", f"/OS-TRUST/trusts/{trust_id}")
            raise

    @property
    def _has_application_credential(self) -> bool:
        with contextlib.suppress(KeyError):  # The token has no such field.
            return bool(self._access.application_credential_id)
        return False

    def _info_with_standing_trust(self) -> schema.Info:
        return self.call("GET", "/info", schema.Info, standing="true")

    def _standing_trust(self) -> str:
        if trust_id := self._info_with_standing_trust().standing_trust_id:
            return trust_id
        raise exceptions.Error(
            "An application credential cannot make the Keystone trust through which the queue "
            "starts servers. Have its user log in to this project once, and run 'job authorize'."
        )

    def authorize(self) -> str:
        """Let the caller's application credentials submit jobs. Returns the standing trust's id."""
        info = self._info_with_standing_trust()
        return info.standing_trust_id or self._make_trust(info, schema.STANDING_TRUST_MARK)

    def revoke(self) -> None:
        """Undo ``authorize``."""
        while trust_id := self._info_with_standing_trust().standing_trust_id:
            writes.send(self._cloud, "identity", "DELETE", f"/OS-TRUST/trusts/{trust_id}")

    def _make_trust(self, info: schema.Info, mark: str) -> str:
        roles = [name for name in info.trust_roles if name in self._access.role_names]
        if not roles:
            raise exceptions.Error(f"A job needs the role {' or '.join(info.trust_roles)}.")
        trust = {
            "trustor_user_id": self._access.user_id,
            "trustee_user_id": info.trustee_user_id,
            "project_id": self._access.project_id,
            "roles": [{"name": name} for name in roles],
            "impersonation": True,
            mark: info.queue_id,
        }
        try:
            made = writes.send(
                self._cloud, "identity", "POST", "/OS-TRUST/trusts", {"trust": trust}
            )
        except sdk.ForbiddenException as error:
            raise exceptions.Error(
                "The queue starts your servers through a Keystone trust, and this login may not "
                "make one. An application credential cannot: log in as yourself. "
                f"Keystone said: {connection.detail(error)}"
            ) from error
        except sdk.NotFoundException as error:
            raise exceptions.Error(
                "The queue starts your servers through a Keystone trust, and Keystone makes one "
                "only from roles that it has stored. Yours seem to come from the groups of a "
                f"federated login. Ask your administrator to give you the role {roles[0]} in the "
                "project, or to set the identity provider's authorization_ttl. "
                f"Keystone said: {connection.detail(error)}"
            ) from error
        return str(made["trust"]["id"])

    def cancel(self, job_id: str, delete_servers: bool = False) -> schema.Job:
        request = schema.Cancellation(delete_servers)
        return self.call("POST", f"/jobs/{job_id}/cancel", schema.Job, request)

    def change(self, job_id: str, change: schema.JobChange) -> schema.Job:
        return self.call("PATCH", f"/jobs/{job_id}", schema.Job, change)

    def extend(self, job_id: str, by_s: float) -> schema.Job:
        """Ask for more time. The next decision answers, and clears ``pending_time_limit_s``."""
        return self.call("POST", f"/jobs/{job_id}/extend", schema.Job, schema.Extension(by_s))

    def reserve(self, new: schema.NewReservation) -> schema.Reservation:
        """Ask for a reservation, which is ``pending`` until the next decision."""
        return self.call("POST", "/reservations", schema.Reservation, new)

    def delete_reservation(self, reservation_id: str) -> schema.Reservation:
        return self.call("DELETE", f"/reservations/{reservation_id}", schema.Reservation)

    def jobs(self, **query: str | None) -> Iterator[schema.Job]:
        while page := self.call("GET", "/jobs", schema.Jobs, None, **query):
            yield from page.jobs
            if page.next is None:
                return
            query["marker"] = page.next

    def reservations(self, **query: str | None) -> Iterator[schema.Reservation]:
        while page := self.call("GET", "/reservations", schema.Reservations, None, **query):
            yield from page.reservations
            if page.next is None:
                return
            query["marker"] = page.next

    def job(self, key: str, **query: str) -> schema.Job:
        """By id or name."""
        if _UUID.fullmatch(key):
            return self.call("GET", f"/jobs/{key}", schema.Job)
        return _the_one("job", key, list(self.jobs(name=key, all="true", **query)))

    def job_or_sweep(self, key: str) -> list[schema.Job]:
        """One job, or all the jobs of a sweep, by id or name."""
        found = list(self.jobs(name=key, all="true"))
        if not found:
            return [self.job(key)]
        by_id: dict[str, list[schema.Job]] = {}
        for job in found:
            by_id.setdefault(job.id if job.name == key else job.array_id or job.id, []).append(job)
        return by_id[_the_one("job", key, [sweeps.as_one(key, own) for own in by_id.values()]).id]

    def log(self, job_id: str, rank: int, since: int = 0) -> schema.Log:
        return self.call(
            "GET", f"/jobs/{job_id}/logs", schema.Log, rank=str(rank), since=str(since)
        )

    def hourly_activity(self, job_id: str) -> list[schema.JobHour]:
        return self.call("GET", f"/jobs/{job_id}/activity", schema.JobActivity).hours

    def info(self) -> schema.Info:
        return self.call("GET", "/info", schema.Info)

    def activity(self) -> schema.Activity:
        return self.call("GET", "/activity", schema.Activity)

    def reservation(self, key: str) -> schema.Reservation:
        if _UUID.fullmatch(key):
            return self.call("GET", f"/reservations/{key}", schema.Reservation)
        return _the_one("reservation", key, list(self.reservations(name=key, all="true")))

    def usage(
        self, start: datetime.datetime, end: datetime.datetime, by: str, project_id: str | None
    ) -> schema.Usage:
        """Without ``project_id``: all projects' usage if policy allows, or else the caller's."""
        query = {"start": start.isoformat(), "end": end.isoformat(), "by": by}
        if not project_id:
            with contextlib.suppress(Forbidden):
                return self.call("GET", "/usage", schema.Usage, None, all_projects="true", **query)
        return self.call("GET", "/usage", schema.Usage, None, project_id=project_id, **query)

    def shares(self) -> list[schema.Share]:
        """The shares of all projects if policy allows, or else of the caller's project."""
        with contextlib.suppress(Forbidden):
            return self.call("GET", "/shares", schema.Shares, all_projects="true").shares
        return self.call("GET", "/shares", schema.Shares).shares

    def set_share(self, project_id: str, change: schema.ShareChange) -> schema.Share:
        return self.call("PATCH", f"/shares/{parse.quote(project_id)}", schema.Share, change)

    def purge(self, request: schema.Purge) -> schema.Purged:
        return self.call("POST", "/purge", schema.Purged, request)

    def status(self) -> schema.Status:
        return self.call("GET", "/status", schema.Status)


def with_queue_state(cloud: Connection, snapshot: Snapshot) -> Snapshot:
    """The snapshot with the queue's part. A queue that fails or hangs is one of its facts."""
    try:
        state = Client(cloud, VIEW_TIMEOUT_S).call("GET", "/holders", QueueState)
    except NoQueue:
        state = QueueState("absent")
    except Forbidden:
        return snapshot
    except exceptions.Error:
        state = QueueState("silent")
    return dataclasses.replace(snapshot, queue=state)


def gpu_errors(cloud: Connection, host_id: str) -> list[str]:
    """A sentence for each error that a guest on a host has reported in the last week."""
    try:
        queue = Client(cloud, VIEW_TIMEOUT_S)
        found = queue.call("GET", "/activity/errors", schema.Activity).errors
    except NoQueue:
        return []
    except exceptions.Error as error:
        return [f"What guests report of its GPUs is not known. {error}"]
    return [
        f"Server {each.server_id} has reported uncorrected errors ({each.count}) until "
        f"{each.at:%F %T} UTC. Its GPUs: {', '.join(each.addresses)}."
        for each in found
        if each.host_id == host_id
    ]


def check_extended(job: schema.Job) -> None:
    """Raise if the job was not extended. Call this once the queue has answered ``extend``."""
    if job.extension_refused or job.state in OVER:
        raise exceptions.DoesNotFit(f"Not extended. {job.extension_refused or job.message}")


def check_booked(booking: schema.Reservation) -> None:
    """Raise if the reservation was not booked. Call this once it is no longer pending."""
    if booking.state in OVER:
        raise exceptions.DoesNotFit(f"Not booked. {booking.message}")


def _the_one(kind: str, name: str, found: list[Named]) -> Named:
    """Of the records with a name, the one that is not over, or else the newest."""
    live = [each for each in found if each.state not in OVER]
    if len(live) > 1:
        ids = ", ".join(each.id for each in live[:5])
        raise exceptions.Error(f"More than one {kind} is named {quote(name)}. Give an id: {ids}.")
    if not found:
        raise exceptions.Error(f"There is no {kind} {quote(name)}. See '{kind} list'.")
    return (live or found)[-1]
