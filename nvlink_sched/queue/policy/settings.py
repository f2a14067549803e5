"""What the operator has set: for the whole policy, and for each project."""

from __future__ import annotations

from typing import Hashable, Mapping, NamedTuple


class Weights(NamedTuple):
    size: float = 2.0
    brevity: float = 1.5
    fair_share: float = 30.0
    """How sharply urgency falls past a share: by this many halvings for each doubling of usage."""


class PolicySettings(NamedTuple):
    weights: Weights = Weights()
    start_s: float = 120
    """The time from a decision until a job's servers are active."""
    min_run_s: float = 600
    """How long a job runs before it may be preempted."""
    preemption_s: float = 240
    """The time from a preempted job's notice until its GPUs are free."""
    open_hold_s: float = 3600
    """See ``hold_price.IdleAccount``."""
    overdue_s: float = 5400
    """See ``order``."""

    @property
    def recall_s(self) -> float:
        """How soon GPUs can be had back from a preemptible job that is started now."""
        return self.start_s + self.min_run_s + self.preemption_s


class Project(NamedTuple):
    weight: float = 1.0
    usage: float = 0.0
    """Its decayed GPU time."""
    quota: Mapping[Hashable, int] = {}
    """What is left of each limit, by Nova's name for it or by a ``quota.UserCap``."""
    guaranteed: Mapping[str, int] = {}
    """GPUs by resource class."""
    kept: Mapping[str, int] = {}
    """By host, the units that the last decision set aside for the guarantee."""
