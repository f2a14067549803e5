"""Find out whether a job could start, before it holds GPUs or has other jobs stopped."""

from __future__ import annotations

import time
from typing import Callable, Collection, Hashable, Mapping

from nvlink_sched.cloud import quotas
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.snapshot import Flavor, Snapshot
from nvlink_sched.queue import prerequisites, servers
from nvlink_sched.queue.engine import job_controller
from nvlink_sched.queue.engine.context import SLOW_WORK_S, Context, report
from nvlink_sched.queue.lifecycle import Transition
from nvlink_sched.queue.logins import BadTrust
from nvlink_sched.queue.prerequisites import NotYet, QuotaFull, Unmet
from nvlink_sched.queue.store import rows
from nvlink_sched.queue.store.records import JobRecord, Pause, Phase

_TRUST_IS_GONE = "The queue can no longer act for the user who submitted it."
_ROLES_ARE_GONE = (
    "The user who submitted it is disabled, or has lost their roles in the project. Roles that "
    "come from a federated login's groups lapse after a time, and logging in again renews them."
)


class Readiness:
    """Remembers for a while which jobs were ready, so the first job is not checked every cycle."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._ready_until: dict[str, float] = {}

    def not_ready(
        self,
        jobs: Collection[JobRecord],
        flavors: Mapping[str, Flavor],
        snapshot: Snapshot,
        now: float,
        afresh: bool,
    ) -> list[JobRecord]:
        """Check some jobs in line, and return those that are not ready: each is paused or failed.

        Once the cycle has had its time for slow work, a job that is due for a check is not ready.

        :param flavors: by job id, the flavor to check the job with.
        :param afresh: ignore the results of earlier checks.
        """
        self._ready_until = {key: until for key, until in self._ready_until.items() if until > now}
        due = [job for job in jobs if afresh or job.id not in self._ready_until]
        passed: set[Hashable] = set()

        def kind(job: JobRecord) -> Hashable:
            """The new jobs of a sweep ask for the same things, so one check serves all."""
            is_alike = job.array_id and not job.progress.servers
            return (job.array_id, job.trust_id, flavors[job.id].id) if is_alike else job.id

        def check_once(job: JobRecord) -> None:
            if kind(job) not in passed:
                _check(self._context, job, flavors[job.id], snapshot)
                passed.add(kind(job))

        calls = Calls(self._context.logins.own)
        ready = calls.each(lambda job: self._judge(job, check_once, now), due)
        return [job for job, is_ready in zip(due, ready) if not is_ready]

    def _judge(self, job: JobRecord, check: Callable[[JobRecord], None], now: float) -> bool:
        context, progress = self._context, job.progress
        recheck_at = now + context.settings.retry_seconds
        self._ready_until.pop(job.id, None)
        if time.time() > now + SLOW_WORK_S:
            return False
        try:
            check(job)
        except NotYet as cause:
            since = progress.pause.since if progress.pause else now
            progress.pause = Pause(since, str(cause), is_for_quota=isinstance(cause, QuotaFull))
        except Unmet as cause:
            job_controller.enter(context, job, Transition(Phase.FAILED, str(cause)), now)
            return False
        except Exception as error:
            report(f"Job {job.id} could not be checked, and waits", error)
        else:
            self._ready_until[job.id] = recheck_at
            if progress.pause:
                progress.pause = None
                context.save(job)
            return True
        progress.paused_until, progress.has_preempted = recheck_at, False
        context.save(job)
        return False


def _check(context: Context, job: JobRecord, flavor: Flavor, snapshot: Snapshot) -> None:
    """Raise ``Unmet`` if the job cannot start as it is."""
    own = context.logins.own
    assert job.trust_id is not None
    try:
        with context.logins.as_tenant(job.trust_id) as cloud:
            if job.progress.servers:
                prerequisites.check_shelved(own, servers.read(own, job.progress.servers).values())
                return
            # Publishing a flavor anew deletes it for a moment, so one read is not enough.
            is_listed = any(each.id == flavor.id for each in snapshot.flavors)
            if not (is_listed or Calls(cloud).find("compute", f"/flavors/{flavor.id}")):
                raise Unmet(f"Its flavor {flavor.name} has been retired.")
            if job.terms.own_servers:
                return
            with context.database.reading() as database:
                body = rows.create_body(database, job.id)
            image = prerequisites.image_of(cloud, body)
            prerequisites.check_flavor(flavor, image, job.terms, job.project_id)
            quota = quotas.without_gpus(own, job.project_id)
            prerequisites.check_request(cloud, body, job.terms, quota)
    except BadTrust:
        if Calls(own).find("identity", f"/OS-TRUST/trusts/{job.trust_id}"):
            raise NotYet(_ROLES_ARE_GONE) from None
        remedy = "Resume it." if job.progress.servers else "Submit it again."
        raise Unmet(f"{_TRUST_IS_GONE} {remedy}") from None
