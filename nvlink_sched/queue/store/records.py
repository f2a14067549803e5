"""Jobs and reservations as the database keeps them. Times are Unix times.

The API writes a record once. Afterwards it writes only the tenant's requests (the ``wants_`` fields
and ``resume_trust_id``, which also set ``is_open``) and the operator's (``is_held`` and
``given_priority``). Only the deciding copy changes the other fields.
"""

# msgspec evaluates the fields' annotations, which Python 3.8 can only do in this spelling.
# ruff: noqa: UP006, UP045
from __future__ import annotations

import enum
from typing import Dict, List, Optional

import msgspec

from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import holds
from nvlink_sched.queue import schema
from nvlink_sched.queue.policy.hold_price import IdleAccount

Devices = Dict[str, List[str]]
"""Provider UUIDs, by host id."""


class Phase(enum.Enum):
    """``queue.lifecycle`` says what each phase means, and how a job leaves it."""

    WAITING = "waiting"
    PREEMPTED = "preempted"
    ASKING = "asking"
    BUILDING = "building"
    UNDOING = "undoing"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"
    FAILED = "failed"
    CANCELLED = "cancelled"


IN_LINE = (Phase.WAITING, Phase.PREEMPTED)
STARTING = (Phase.ASKING, Phase.BUILDING)
STOPPING = (Phase.UNDOING, Phase.STOPPING)
OVER = (Phase.ENDED, Phase.FAILED, Phase.CANCELLED)


class Setback(enum.Enum):
    """Why a start failed."""

    BUILD = "build"
    """A server failed on its host, or was not active in time."""
    INVALID = "invalid"
    """Nova's API rejected the request."""
    REFUSED = "refused"
    """The scheduler found no host, though the job's devices were free."""
    RACE = "race"
    """The job's devices were taken or went out of service first."""
    QUOTA = "quota"
    CLOUD = "cloud"
    """A service failed, which is not the job's doing."""
    LOGIN = "login"
    """Keystone did not accept the job's trust."""


REFUSALS = (Setback.INVALID, Setback.REFUSED)


class Problem(enum.Enum):
    """Why a server has not given its GPUs back."""

    HOST_DOWN = "host-down"
    STUCK = "stuck"
    """The server does not power off, or Nova does not finish a task on it."""
    FAILING = "failing"
    """A call to Nova or Glance, or the upload of its disk, has failed."""
    UNSHELVABLE = "unshelvable"
    """Shelving would destroy its ephemeral disk, or Nova does not shelve such a server."""


class Outcome(enum.Enum):
    """How a run of a job's command has ended, where that is why the job stops."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    NEVER_STARTED = "never-started"
    INTERRUPTED = "interrupted"
    """It stopped for a notice that was then withdrawn."""


class Rank(msgspec.Struct):
    server: str
    state: str = ""
    """The last state that its guest has reported in this run."""
    is_told: bool = False
    """Its metadata has this run."""
    status: int = 0
    ended_at: float = 0
    """By the guest's clock."""
    read_at: float = 0
    has_gpu_errors: bool = False


class Run(msgspec.Struct):
    """One start of a job's command, on all its servers."""

    number: int
    ranks: List[Rank]
    told_at: float = 0
    """When the last rank was told."""


class GroupPolicy(msgspec.Struct):
    id: str
    policy: str
    max_per_host: int = 1


class Ask(msgspec.Struct):
    """The GPUs that a job or a reservation is for."""

    flavors: List[Flavor]
    count: int
    zone: Optional[str] = None
    segment_size: Optional[int] = None
    volume_backed: bool = False
    group: Optional[GroupPolicy] = None
    image_traits: List[str] = []
    """The traits that the image requires of a host."""


class Terms(msgspec.Struct):
    ask: Ask
    hint: str
    """The value of the scheduler hint with which the job's servers open its holds."""
    priority: schema.Priority = "normal"
    preemptible: bool = False
    delete_servers: bool = False
    start_timeout_s: float = 1800
    max_wait_s: Optional[float] = None
    reservation_id: Optional[str] = None
    not_before: float = 0
    not_after: Optional[float] = None
    """When the job's reservation ends."""
    discard_ephemeral: bool = False
    command: Optional[str] = None
    """The beginning of the command, for people to read. The whole is in the user data."""
    max_restarts: int = 0
    idle_limit_s: Optional[float] = None
    after: List[str] = []
    """The ids of the jobs and sweeps that must succeed first."""
    array_index: Optional[int] = None
    array_limit: Optional[int] = None
    own_servers: bool = False
    """The job's owner creates its servers, on its hold."""


class StartAttempt(msgspec.Struct):
    """One try at starting a job's servers."""

    flavor_id: str
    devices: Devices
    began: float
    tag: Optional[str] = None
    """The tag on the servers that the attempt creates; None where it unshelves servers."""
    sent: int = 0
    """Calls to Nova that may have been made. A create is noted before it is sent."""
    sent_at: float = 0
    answered: int = 0
    setback: Optional[Setback] = None
    has_preempted: bool = False
    circumstances: str = ""
    """A digest of the job's flavors and these hosts. A refusal stands until the digest changes."""
    quota_left: Dict[str, int] = {}


class Cleanup(msgspec.Struct):
    """One server that is being stopped, and then shelved or deleted."""

    since: float
    preempted_for: Optional[str] = None
    is_off: bool = False
    problem: Optional[Problem] = None
    asked_at: float = 0
    """When Nova was last asked to do something with the server."""
    launched_at: str = ""
    """The server's ``launched_at`` when the shelve was sent. A later value shows an unshelve."""
    is_shelving: bool = False
    """A shelve may have been sent, and has not been seen to fail."""
    failures: int = 0
    next_try: float = 0
    was_kept_in_use: bool = False
    """The server was still running or busy when it should have stopped."""
    has_queue_lock: bool = False
    had_owner_lock: bool = False
    kept_image: Optional[str] = None
    """The image that is to outlast the server."""

    @property
    def is_billed(self) -> bool:
        """A project does not pay for a stopped server that only the cloud keeps on its GPUs."""
        if self.problem is Problem.HOST_DOWN:
            return False
        is_the_owners_doing = self.was_kept_in_use or self.problem is Problem.UNSHELVABLE
        return not self.is_off or is_the_owners_doing


class Pause(msgspec.Struct):
    """A job in line that is known to be unable to start, until somebody changes something."""

    since: float
    message: str
    is_for_quota: bool = False


class Progress(msgspec.Struct):
    time_limit_s: Optional[float] = None
    message: str = ""
    queued_at: Optional[float] = None
    """When the job was last resumed."""
    eligible_at: Optional[float] = None
    """When the jobs that it was to follow had succeeded."""
    ended_at: Optional[float] = None

    # Its servers.
    servers: List[str] = []
    flavor_id: Optional[str] = None
    leftovers: List[str] = []
    """Servers that the job will not use again, such as those that ran in a failed start."""
    released: List[str] = []
    """Servers that their owner has taken back into use, and that the queue leaves alone."""
    lost_tags: List[str] = []
    """The tags of failed starts' unanswered creates. Servers that appear with one are leftovers."""
    watched_until: float = 0
    """Until then, the queue looks for servers that others have made on the job's hold."""
    cleanups: Dict[str, Cleanup] = {}
    """By server id."""
    is_deleting: bool = False
    """A cancellation has asked for the deletion of its servers."""
    fate: str = ""
    """A sentence on what the last cleanup did."""
    kept_images: List[str] = []
    needs_new_servers: bool = False
    """It restarts without the servers that it had, since one of them is on a dead host."""

    # Starting.
    attempt: Optional[StartAttempt] = None
    failed_attempt: Optional[StartAttempt] = None
    """The last failed start that the job itself caused. Kept until the cause may have changed."""
    failed_tries: int = 0
    setbacks: int = 0
    """Failed starts in a row, including those that do not count in ``failed_tries``."""
    last_setback: Optional[Setback] = None
    pause: Optional[Pause] = None
    paused_until: float = 0
    avoid: List[str] = []
    """Hosts on which the job could not start."""
    has_preempted: bool = False

    # Running.
    running_since: float = 0
    ran_s: float = 0
    """How long the job had run when it was last stopped."""
    expected_s: Optional[float] = None
    """Its length as it was predicted when it last started."""
    size: int = 0
    """How many servers the job was started with."""
    off_since: Optional[float] = None
    """Since when all its servers have been powered off."""
    broken_since: Optional[float] = None
    """Since when one of its servers has been deleted, in ERROR or on a dead host."""
    preempted_for: Optional[str] = None
    """The id of a job or a reservation, or ``maintenance``."""
    maintenance_at: Optional[float] = None
    """When the next window of one of its hosts starts."""
    keeps_servers: bool = False
    """Maintenance has stopped it, and its owner had agreed to a deletion only at its end."""
    notice_for: Optional[float] = None
    """The stop time that the job's servers have been given in their notice."""
    notice_cause: str = ""
    stopping_since: float = 0

    # Its command.
    run: Optional[Run] = None
    runs: int = 0
    rank_order: List[str] = []
    outcome: Optional[Outcome] = None
    exit_code: Optional[int] = None
    failed_rank: Optional[int] = None
    restarts: int = 0

    # Extensions.
    ranked_limit_s: Optional[float] = None
    """The time limit with which the job won its turn."""
    extensions: int = 0
    extension_refused: str = ""
    """Why the last extension was refused."""


class JobRecord(msgspec.Struct):
    id: str
    name: str
    project_id: str
    user_id: str
    trust_id: Optional[str]
    """None once the job is over and its trust is deleted."""
    submitted_at: float
    gpus: int
    terms: Terms
    progress: Progress
    phase: Phase = Phase.WAITING
    started_at: Optional[float] = None
    preemptions: int = 0
    is_open: bool = True
    """Whether cycles read the job: it is not over, is being cleaned up, or has a request."""
    wants_cancel: bool = False
    wants_deletion: bool = False
    wants_limit_s: Optional[float] = None
    resume_trust_id: Optional[str] = None
    """A request to resume the job, with this trust."""
    is_held: bool = False
    given_priority: Optional[schema.Priority] = None
    """The class that the operator has given the job, in place of the one that it asked for."""
    array_id: Optional[str] = None
    array_name: Optional[str] = None

    @property
    def has_succeeded(self) -> bool:
        is_complete = self.terms.command is None or self.progress.exit_code == 0
        return self.phase is Phase.ENDED and is_complete

    @property
    def awaits_its_owners_servers(self) -> bool:
        attempt = self.progress.attempt
        is_granted = self.phase is Phase.BUILDING and self.terms.own_servers
        return is_granted and attempt is not None and attempt.tag is not None

    @property
    def priority(self) -> schema.Priority:
        return self.given_priority or self.terms.priority

    @property
    def deletes_servers(self) -> bool:
        return self.deletes_when_stopped or self.wants_deletion or self.progress.is_deleting

    @property
    def deletes_when_stopped(self) -> bool:
        return self.terms.delete_servers and not self.progress.keeps_servers

    @property
    def may_lose_ephemeral_disks(self) -> bool:
        """Whether its owner has agreed to that, for a stop that comes before the job's end."""
        terms = self.terms
        return terms.discard_ephemeral or (terms.delete_servers and terms.preemptible)

    @property
    def starting_key(self) -> str:
        """The key of the hold that its servers open."""
        return holds.key_for_hint(self.project_id, self.terms.hint)

    @property
    def waiting_key(self) -> str:
        """The key of its hold while it waits. An extension changes it, and so ends its promise."""
        return holds.closed_key(self.id + "+" * self.progress.extensions)

    @property
    def is_over(self) -> bool:
        """Whether the job is over, and its owner has not asked to resume it."""
        return self.phase in OVER and self.resume_trust_id is None

    @property
    def all_servers(self) -> list[str]:
        return [*self.progress.servers, *self.progress.leftovers]

    @property
    def waiting_since(self) -> float:
        return self.progress.queued_at or self.progress.eligible_at or self.submitted_at

    @property
    def has_lost_its_servers(self) -> bool:
        """Whether the job has to continue with the servers that it had, and none is left."""
        goes_on = self.started_at is not None or self.progress.queued_at is not None
        gets_new_ones = self.deletes_when_stopped or self.progress.needs_new_servers
        return goes_on and not (self.progress.servers or gets_new_ones)

    @property
    def awaits_cleanup(self) -> bool:
        """Whether a server that the job would continue with is not shelved yet."""
        return not self.progress.cleanups.keys().isdisjoint(self.progress.servers)

    @property
    def time_left_s(self) -> float | None:
        """What is left of the time limit, not counting the run that is under way."""
        limit = self.progress.time_limit_s
        return None if limit is None else max(0, limit - self.progress.ran_s)

    def deadline(self, running_since: float, stop_s: float) -> float | None:
        """When the job's time is up: at the latest, ``stop_s`` before its reservation ends."""
        left, booked = self.time_left_s, self.terms.not_after
        ends = [] if left is None else [running_since + left]
        return min(ends + ([] if booked is None else [booked - stop_s]), default=None)


class Booking(enum.Enum):
    PENDING = "pending"
    BOOKED = "booked"
    REFUSED = "refused"
    ENDED = "ended"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


LIVE_BOOKINGS = (Booking.PENDING, Booking.BOOKED)


class ReservationRecord(msgspec.Struct):
    id: str
    name: str
    project_id: str
    user_id: str
    submitted_at: float
    starts_at: float
    ends_at: float
    ask: Ask
    phase: Booking = Booking.PENDING
    devices: Devices = {}
    is_used: bool = False
    message: str = ""
    wants_cancel: bool = False


class Grants(msgspec.Struct):
    """What the operator has set for a project. GPUs are by model."""

    weight: Optional[float] = None
    """None leaves it to the option ``shares``."""
    guaranteed: Dict[str, int] = {}
    booking_allowance: Dict[str, int] = {}
    user_caps: Dict[str, Dict[str, int]] = {}
    """By user id."""


class StoredOutlook(msgspec.Struct, array_like=True):
    place: Optional[int]
    reason: str
    start: Optional[float]
    shelved: int = 0
    """For a job that waits for quota: its project's shelved servers, which use some quota."""


class LastCycle(msgspec.Struct):
    """The outcome of the last decision. It is one value, since one start changes every place."""

    status: schema.Status = msgspec.field(default_factory=schema.Status)
    outlooks: Dict[str, StoredOutlook] = {}
    oldest_since: Dict[str, float] = {}
    idle: IdleAccount = IdleAccount()
    first: List[str] = []
    """These three are the policy's ``Memory``."""
