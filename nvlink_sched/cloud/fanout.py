"""Ask several clouds or regions one question, in parallel."""

from __future__ import annotations

import dataclasses
from concurrent import futures
from typing import TYPE_CHECKING, Callable, Generic, NamedTuple, Sequence, TypeVar

from nvlink_sched import exceptions

if TYPE_CHECKING:
    from openstack.connection import Connection

T = TypeVar("T")

LOGIN_TIMEOUT_S = 20
"""A cloud that is silent for this long must not hold up the answers of the others."""
_MOST_AT_ONCE = 16


class Target(NamedTuple):
    """A cloud and a region. None stands for what the global options and the environment say."""

    cloud: str | None = None
    region: str | None = None

    def __str__(self) -> str:
        return ":".join(part for part in self if part)


@dataclasses.dataclass(frozen=True)
class CloudAnswer(Generic[T]):
    target: Target
    connection: Connection
    value: T


class CloudFailure(NamedTuple):
    target: Target
    reason: str


def ask(
    targets: Sequence[Target],
    connect: Callable[[Target], Connection],
    question: Callable[[Connection], T],
) -> tuple[list[CloudAnswer[T]], list[CloudFailure]]:
    """The answers and the failures, each in the order of ``targets``."""
    failures = {}
    pending = {}
    with futures.ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        for target in targets:
            try:
                # Connect in this thread, because connecting may ask for a password.
                pending[target] = pool.submit(_answer, target, connect(target), question)
            except Exception as error:
                failures[target] = _failure(target, error)
    answers = []
    for target, future in pending.items():
        try:
            answers.append(future.result())
        except Exception as error:
            failures[target] = _failure(target, error)
    return answers, [failures[target] for target in targets if target in failures]


def _answer(
    target: Target, cloud: Connection, question: Callable[[Connection], T]
) -> CloudAnswer[T]:
    session = cloud.session
    timeout = session.timeout
    session.timeout = min(timeout or LOGIN_TIMEOUT_S, LOGIN_TIMEOUT_S)
    session.get_auth_headers()
    session.timeout = timeout
    return CloudAnswer(target, cloud, question(cloud))


def _failure(target: Target, error: Exception) -> CloudFailure:
    from nvlink_sched.cloud import connection

    if isinstance(error, exceptions.Error):
        return CloudFailure(target, str(error))
    # Even a proxy's login page in place of JSON fails only this cloud, not the command.
    return CloudFailure(target, connection.describe(error) or f"{type(error).__name__}: {error}")
