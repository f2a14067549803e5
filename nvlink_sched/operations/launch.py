"""Start a job on the best flavor and cloud where it fits, waiting for capacity if asked to."""

from __future__ import annotations

import time
from typing import Any, Callable, NamedTuple, Sequence

import tenacity
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import fanout
from nvlink_sched.fleet import selectors
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model.refusals import QUEUE_ONLY
from nvlink_sched.operations import jobs, offers

FIRST_PAUSE_S = 5
LONGEST_PAUSE_S = 120

AskClouds = Callable[[Callable[[Connection], Any]], Sequence[fanout.CloudAnswer[Any]]]
"""Puts a question to each cloud that the job may run in."""

# The jitter keeps jobs that wait for the same GPUs from colliding each time.
_BACKOFF = tenacity.wait_exponential(FIRST_PAUSE_S, LONGEST_PAUSE_S) + tenacity.wait_random(0, 2)


class NoSuchFlavor(exceptions.DoesNotFit):
    """No flavor meets the need, or could ever hold the job, so waiting would not help."""


class Started(NamedTuple):
    servers: list[Any]
    """Nova's records of the servers, all active."""
    gpu_flavor: selectors.GpuFlavor
    target: fanout.Target
    tag: str


class _Option(NamedTuple):
    """One flavor of one cloud."""

    answer: fanout.CloudAnswer[Any]
    offer: offers.FlavorOffer

    @property
    def label(self) -> str:
        where = f" in {self.answer.target}" if str(self.answer.target) else ""
        return self.offer.gpu_flavor.flavor.name + where


def start(
    job: jobs.Job,
    selector: selectors.Selector,
    ask_clouds: AskClouds,
    tell: Callable[[str], None],
    patience_s: float = 0,
) -> Started:
    """Try every flavor that meets the need, again and again until ``patience_s`` has passed.

    :raises exceptions.DoesNotFit: with each flavor's reason from the last round.
    """
    deadline = time.monotonic() + patience_s

    def seconds_left() -> float:
        return max(0.0, deadline - time.monotonic())

    def announce(state: tenacity.RetryCallState) -> None:
        assert state.outcome and state.next_action
        tell(
            f"{state.outcome.exception()}\nTrying again in {state.next_action.sleep:.0f} s; "
            f"{seconds_left():.0f} s are left."
        )

    rounds = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(exceptions.DoesNotFit)
        & tenacity.retry_if_not_exception_type(NoSuchFlavor),
        stop=lambda _: not seconds_left(),
        wait=lambda state: min(seconds_left(), _BACKOFF(state)),
        before_sleep=announce,
        reraise=True,
    )

    def one_round() -> Started:
        is_first = rounds.statistics["attempt_number"] == 1
        found = _offers(job, selector, ask_clouds, tell if is_first else lambda _sentence: None)
        try:
            return _try_each(job, found, tell)
        except exceptions.DoesNotFit:
            if is_first and patience_s:
                _check_worth_waiting(job, found)
            raise

    return rounds(one_round)


def _shortage(offer: offers.FlavorOffer, job: jobs.Job) -> str | None:
    """Why the job does not fit according to the cloud's forecast, or None."""
    together = job.segments[0]
    if offer.fits(together) is False:
        where = " of a segment" if together < job.count else ""
        return f"Only {offer.room} of {together} servers{where} fit now."
    if offer.room_in_all is not None and offer.room_in_all < job.count:
        return f"Only {offer.room_in_all} of {job.count} servers fit now."
    return None


def _offers(
    job: jobs.Job, selector: selectors.Selector, ask_clouds: AskClouds, tell: Callable[[str], None]
) -> list[_Option]:
    """The flavors of all clouds that meet the need, best first."""
    visible: list[Flavor] = []

    def question(cloud: Connection) -> tuple[list[offers.FlavorOffer], dict[str, Any]]:
        flavors = offers.flavors(cloud)
        visible.extend(flavors)
        return offers.of(cloud, selector.select(flavors), job.zone), jobs.request(cloud, job)

    found = [_Option(answer, offer) for answer in ask_clouds(question) for offer in answer.value[0]]
    for sentence in selector.unknown_models(visible):
        tell(sentence)
    if not found:
        raise NoSuchFlavor(selectors.NO_MATCH)
    found = [each for each in found if not each.offer.is_queue_only]
    if not found:
        raise NoSuchFlavor(QUEUE_ONLY)
    return sorted(found, key=lambda each: selector.rank(each.offer.gpu_flavor))


def _check_worth_waiting(job: jobs.Job, options: Sequence[_Option]) -> None:
    refusals = []
    for each in options:
        cloud, flavor = each.answer.connection, each.offer.gpu_flavor
        never = offers.why_never(cloud, flavor, job.count, job.segments[0])
        if never is None:
            return
        refusals.append(f"{each.label}: {never}")
    raise NoSuchFlavor("\n".join([*refusals, "Waiting would not help. Ask for less."]))


def _try_each(job: jobs.Job, options: Sequence[_Option], tell: Callable[[str], None]) -> Started:
    refusals = []
    for option in options:
        (answer, offer), label = option, option.label
        if short := _shortage(offer, job):
            refusals.append(f"{label}: {offer.reason or short}")
            continue
        attempt = jobs.LaunchAttempt(answer.connection, job, tell)
        # Show the tag before any server exists, so that a killed run's servers can be found.
        tell(f"Starting {job.count} x {label}, with the tag {attempt.tag}.")
        try:
            servers = attempt.run(answer.value[1], offer.gpu_flavor.flavor.id)
        except exceptions.DoesNotFit as refusal:
            refusals.append(f"{label}: {refusal}")
        else:
            return Started(servers, offer.gpu_flavor, answer.target, attempt.tag)
    raise exceptions.DoesNotFit("\n".join(refusals))
