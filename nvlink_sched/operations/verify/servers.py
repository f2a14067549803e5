"""The servers of one run of ``verify``: start them, read their reports, and delete them."""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
from typing import Callable, Iterator, NamedTuple, Sequence

import tenacity
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection, read_placement
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.snapshot import Flavor, Snapshot
from nvlink_sched.model import specs
from nvlink_sched.operations import jobs, polling
from nvlink_sched.operations.verify import inside
from nvlink_sched.operations.verify.results import Expected

TAG = "nvlink-verify"
"""The tag on the servers of every run, beside the run's own tag."""

RELEASE_S = 10
"""How long after a deletion its GPUs may still look taken to the scheduler."""


class Booted(NamedTuple):
    id: str
    tag: str
    expected: Expected

    @property
    def gpus(self) -> frozenset[str]:
        return frozenset(gpu.id for gpu in self.expected.gpus)


class VerifyServers:
    def __init__(
        self,
        cloud: Connection,
        snapshot: Snapshot,
        image: str,
        networks: Sequence[str],
        timeout_s: float,
        tag: str | None = None,
        hold: str | None = None,
    ) -> None:
        """``timeout_s`` is for a server to become active, and again for it to report.

        :param tag: of this run's servers, in place of a new one.
        :param hold: the hint that opens a hold to them.
        """
        self._cloud = cloud
        self._calls = Calls(cloud)
        self._hints = {"os:scheduler_hints": {specs.HOLD_HINT: hold}} if hold else {}
        self.snapshot = snapshot
        self.tag = tag or f"{TAG}-{uuid.uuid4().hex[:16]}"
        self._job = jobs.Job(
            name=TAG,
            count=1,
            image=image,
            networks=tuple(networks) or None,
            user_data=inside.script(),
            config_drive=True,
            timeout_s=timeout_s,
            tags=(TAG, self.tag),
        )
        # Looks the image and the networks up, so that a wrong name fails before anything starts.
        jobs.request(cloud, self._job)
        self._has_deleted = False

    def of_other_runs(self) -> int:
        return sum(self.tag not in each["tags"] for each in jobs.tagged(self._cloud, TAG))

    @contextlib.contextmanager
    def cleaning_up(self, tell: Callable[[str], None]) -> Iterator[None]:
        """No server of this run outlives the block, however it ends."""
        try:
            yield
            jobs.delete_tagged(self._cloud, self.tag, _quiet)
        except BaseException as error:
            jobs.clean_up(self._cloud, self.tag, error, tell)
            raise

    def boot(self, flavor: Flavor, host: str | None = None) -> Booted:
        """Start a server, and wait until it is active.

        :raises exceptions.DoesNotFit: for want of GPUs or of quota.
        :raises jobs.ServerFailed: for any other fault of this one server.
        """
        job = dataclasses.replace(self._job, name=f"{TAG}-{flavor.name}"[:63], host=host)
        body = {**jobs.request(self._cloud, job), **self._hints}

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(exceptions.DoesNotFit),
            stop=tenacity.stop_after_delay(RELEASE_S if self._has_deleted else 0),
            wait=tenacity.wait_fixed(2),
            reraise=True,
        )
        def start() -> tuple[str, str]:
            attempt = jobs.LaunchAttempt(self._cloud, job, _quiet)
            (server,) = attempt.run(body, flavor.id)
            return server["id"], attempt.tag

        try:
            server_id, tag = start()
        except sdk.BadRequestException as error:
            raise jobs.ServerFailed(f"Nova refuses it: {connection.detail(error)}") from error
        finally:
            self._has_deleted = False
        return Booted(server_id, tag, self._expected(server_id, flavor))

    def _expected(self, server_id: str, flavor: Flavor) -> Expected:
        consumer = read_placement.consumers(self._calls, [server_id]).get(server_id)
        held = consumer.allocations if consumer else {}
        for host in self.snapshot.gpu_hosts:
            if any(gpu.id in held for gpu in host.gpus):
                return Expected(flavor, host, [each for each in host.devices if each.id in held])
        raise exceptions.Error(
            f"A server of {flavor.name} started without any GPU that was known when verify began. "
            "Run 'nvlink-sched doctor', and verify again."
        )

    def console(self, server: Booted) -> str:
        """The console log once it holds a whole report, or as it is when the time is up."""
        text = ""

        def has_reported() -> bool:
            nonlocal text
            # Nova answers 409 while a guest is not ready.
            with contextlib.suppress(sdk.ConflictException):
                text = self._cloud.compute.get_server_console_output(server.id)["output"]
            return inside.find_report(text).complete

        polling.until(has_reported, self._job.timeout_s)
        return text

    def delete(self, servers: Sequence[Booted]) -> None:
        """Returns when Placement has their GPUs free again."""
        for server in servers:
            jobs.delete_tagged(self._cloud, server.tag, _quiet)
        ids = [server.id for server in servers]
        polling.until(lambda: not read_placement.consumers(self._calls, ids), RELEASE_S)
        self._has_deleted = self._has_deleted or bool(servers)


def _quiet(message: str) -> None:
    """Drop a message: the run reports its progress by flavor, not by server."""
