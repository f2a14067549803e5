"""When to try a request again, and how. Pure, so it is tested without Nova.

An attempt ends in one of the outcomes below. Most change what the next attempt may use, and so can
happen only so often: the shortlist grows until it has every host, the worker's cache is given up
once, and so is each clique. A lost race changes nothing, so it is retried after a pause, a limited
number of times.
"""

from __future__ import annotations

import dataclasses
from typing import AbstractSet, Callable, NamedTuple, Union

import tenacity

from nvlink_sched.model import fit
from nvlink_sched.nova_common.types import Selections

_BACKOFF = tenacity.wait_random_exponential(0.25, max=2)
_GROWTH = 4


@dataclasses.dataclass(frozen=True)
class Placed:
    selections: Selections


@dataclasses.dataclass(frozen=True)
class ShortlistFailed:
    """Other requests took the best hosts, and there are more."""


@dataclasses.dataclass(frozen=True)
class CacheFailed:
    """No host from the cache had room. Only a fresh read can prove that nothing fits."""


@dataclasses.dataclass(frozen=True)
class CliqueFailed:
    """The clique had the GPUs, but Nova's filters would not let every server in."""

    clique: str


@dataclasses.dataclass(frozen=True)
class LostRace:
    """Another request took the GPUs, or took the job to another clique."""

    job_is_split: bool = False


@dataclasses.dataclass(frozen=True)
class NoFit:
    most: int | None = None
    """How many of the servers fit, where that is known to be the cause."""
    causes: AbstractSet[fit.Cause] = frozenset()
    """Why hosts were dropped."""
    overtaken: bool = False
    """While the request waited, others took GPUs that it had seen free. Some may have come free."""


Outcome = Union[Placed, ShortlistFailed, CacheFailed, CliqueFailed, LostRace, NoFit]
Final = Union[Placed, LostRace, NoFit]


class AttemptSettings(NamedTuple):
    """What one attempt may use."""

    shortlist: int
    """How many hosts Nova is shown at first; 0 for all."""
    failed_cliques: frozenset[str] = frozenset()
    may_use_cache: bool = True
    rehearse: bool = False
    """Ask Nova's filters how many servers each host takes, so that no more cliques fail."""
    is_second_look: bool = False


def settle(attempt: Callable[[AttemptSettings], Outcome], shortlist: int, max_races: int) -> Final:
    """Attempt a request until it is placed, does not fit, or has lost ``max_races`` races."""
    settings = AttemptSettings(shortlist)

    def one_race() -> Final:
        nonlocal settings
        while True:
            outcome = attempt(settings)
            if isinstance(outcome, ShortlistFailed):
                settings = settings._replace(shortlist=settings.shortlist * _GROWTH)
            elif isinstance(outcome, CacheFailed):
                settings = settings._replace(may_use_cache=False, failed_cliques=frozenset())
            elif isinstance(outcome, CliqueFailed):
                failed = settings.failed_cliques | {outcome.clique}
                settings = settings._replace(failed_cliques=failed, rehearse=True)
            elif isinstance(outcome, NoFit) and outcome.overtaken and not settings.is_second_look:
                settings = settings._replace(is_second_look=True)
            elif isinstance(outcome, NoFit) and settings.failed_cliques:
                # The count leaves out the failed cliques, which had enough GPUs.
                return NoFit(None, outcome.causes)
            else:
                return outcome

    races = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda outcome: isinstance(outcome, LostRace)),
        stop=tenacity.stop_after_attempt(max_races),
        wait=_BACKOFF,
        retry_error_callback=lambda last: last.outcome and last.outcome.result(),
    )
    return races(one_race)
