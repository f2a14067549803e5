"""What the API takes and gives. Its checks, its OpenAPI document and the client all use these."""

# msgspec evaluates the fields' annotations, which Python 3.8 can only do in this spelling.
# ruff: noqa: UP006, UP045
from __future__ import annotations

import datetime
from typing import Dict, List, Literal, Optional

import msgspec
from typing_extensions import Annotated

SERVICE_TYPE = "nvlink-queue"
TRUST_MARK = "nvlink_queue"
"""A field of a trust, with the id of the queue that it was made for."""
STANDING_TRUST_MARK = "nvlink_queue_standing"
"""The same field of a trust that serves any number of jobs, and that the queue never deletes."""
MAX_BODY_BYTES = 128 << 10
MAX_USER_DATA = 65535 // 4 * 3
"""Nova's limit, before base64."""
MAX_LOG_BYTES = 64 << 10
"""What the queue keeps of each rank's output."""
GUEST_LOG = "/var/log/nvlink-job.log"
GPU_STATES = ("active", "idle", "stopped", "unknown")
STOPPED_STATUSES = ("SHUTOFF", "PAUSED", "SUSPENDED")
"""Those of a server whose GPUs have the state ``stopped``."""
PAGE = 1000
LONGEST_S = 366 * 86400
CLEANUP_PROBLEMS = ("host-down", "stuck", "failing", "unshelvable")

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f]*$")]
Count = Annotated[int, msgspec.Meta(ge=1, le=100_000)]
Seconds = Annotated[float, msgspec.Meta(ge=1, le=LONGEST_S)]
Time = Annotated[datetime.datetime, msgspec.Meta(tz=True)]
Gpus = Annotated[int, msgspec.Meta(ge=0, le=1_000_000)]
Text = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
Variable = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,254}$(?!\n)")]
Measure = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Priority = Literal["low", "normal", "high"]
JobState = Literal["waiting", "starting", "running", "preempted", "ended", "failed", "cancelled"]
ReservationState = Literal[
    "pending", "booked", "active", "refused", "ended", "expired", "cancelled"
]


class Fault(msgspec.Struct):
    code: int
    message: str


class Failure(msgspec.Struct):
    """The body of every error."""

    error: Fault


class Info(msgspec.Struct):
    """What a client needs to make a job's trust. Put queue_id in the trust's nvlink_queue field.

    priorities are the classes that the caller may use. bookable_models are those for which the
    project has a booking allowance, or null if the caller needs none.
    """

    queue_id: str
    trustee_user_id: str
    trust_roles: List[str]
    standing_trust_id: Optional[str] = None
    priorities: List[Priority] = []
    bookable_models: Optional[List[str]] = None


class Script(msgspec.Struct, forbid_unknown_fields=True):
    """A file for /root of each server. Without a command, it is run."""

    name: Annotated[
        str, msgspec.Meta(max_length=100, pattern=r"^[^/\x00-\x1f]*[^./\x00-\x1f]$(?!\n)")
    ]
    text: Text


class Volume(msgspec.Struct, forbid_unknown_fields=True):
    """A volume, by name or id, and where its file system is mounted."""

    volume: Name
    path: Annotated[str, msgspec.Meta(max_length=255, pattern=r"^/[^\x00-\x1f]+$")] = "/data"


class NewJob(msgspec.Struct, forbid_unknown_fields=True):
    """Flavors, the image, networks and the server group go by name or id.

    array is such as 1-30%4. after has ids of jobs or sweeps. With own_servers there is no image:
    the job's owner creates its servers.
    """

    name: Name
    trust_id: Name
    flavors: Annotated[List[Name], msgspec.Meta(min_length=1, max_length=16)]
    image: Optional[Name] = None
    count: Count = 1
    networks: Optional[Annotated[List[Name], msgspec.Meta(max_length=32)]] = []
    key_name: Optional[Name] = None
    security_groups: Annotated[List[Name], msgspec.Meta(max_length=64)] = []
    server_group: Optional[Name] = None
    availability_zone: Optional[Name] = None
    user_data: Optional[Annotated[bytes, msgspec.Meta(max_length=MAX_USER_DATA)]] = None
    config_drive: bool = False
    metadata: Dict[Name, Annotated[str, msgspec.Meta(max_length=255)]] = {}
    volume_gib: Optional[Count] = None
    segment_size: Optional[Count] = None
    start_timeout_s: Seconds = 1800
    max_wait_s: Optional[Seconds] = None
    time_limit_s: Optional[Seconds] = None
    priority: Priority = "normal"
    preemptible: bool = False
    delete_servers: bool = False
    reservation_id: Optional[Name] = None
    discard_ephemeral: bool = False
    command: Optional[Text] = None
    script: Optional[Script] = None
    env: Dict[Variable, Text] = {}
    volumes: Annotated[List[Volume], msgspec.Meta(max_length=16)] = []
    restarts: Annotated[int, msgspec.Meta(ge=0, le=1_000_000)] = 0
    array: Optional[Name] = None
    after: Annotated[List[Name], msgspec.Meta(max_length=32)] = []
    idle_limit_s: Optional[Seconds] = None
    own_servers: bool = False


class GpuActivity(msgspec.Struct):
    """One GPU, in its guest's words. active is the share of recent samples that found it busy."""

    active: Optional[Annotated[float, msgspec.Meta(ge=0, le=1)]] = None
    utilization: Optional[Annotated[float, msgspec.Meta(ge=0, le=100)]] = None
    memory_mib: Optional[Measure] = None
    power_w: Optional[Measure] = None
    celsius: Optional[Measure] = None
    errors: Optional[Measure] = None


class ServerActivity(msgspec.Struct):
    """A server that reports nothing has no gpus here, and no idle_s."""

    server_id: str
    project_id: str
    gpus: List[GpuActivity]
    idle_s: Optional[float]


class ServerHours(msgspec.Struct):
    project_id: str
    user_id: str
    server_id: str
    model: str
    gpu_hours: Dict[str, float]


class GpuErrors(msgspec.Struct):
    """A guest has reported uncorrected errors on some of the host's GPUs with these addresses."""

    host_id: str
    host: str
    server_id: str
    addresses: List[str]
    count: int
    at: Time


class Activity(msgspec.Struct):
    """The servers that have GPUs now, and the errors of the last week."""

    servers: List[ServerActivity]
    hours: List[ServerHours]
    errors: List[GpuErrors]


class Log(msgspec.Struct):
    """dropped counts the bytes before the text that are no longer kept. Pass next as since."""

    text: str
    dropped: int
    next: int


class JobHour(msgspec.Struct):
    start: Time
    gpu_hours: Dict[str, float]


class JobActivity(msgspec.Struct):
    """The last 168 hours in which a job had GPUs, oldest first. The GPU-hours are by state."""

    hours: List[JobHour]


class Job(msgspec.Struct):
    """cleanup is set while servers that it has stopped are still to be shelved or deleted.

    kept_servers have run, and the job does not go on with them. estimated_start is no promise.
    ran_s is how long the job had run when it last stopped. ranks has servers' ids. hold is the
    value of the scheduler hint nvlink_hold, while a job with own_servers waits for them. A list of
    jobs leaves gpu_hours and activity empty. maintenance_at is the earliest time at which
    maintenance takes a running job's GPUs. reservation_stops_at is set where the job's reservation
    will stop it before its time limit does. With has_slices, gpus counts slices.
    """

    id: str
    name: str
    project_id: str
    user_id: str
    state: JobState
    flavor: str
    count: int
    gpus: int
    priority: Priority
    preemptible: bool
    delete_servers: bool
    reservation_id: Optional[str]
    time_limit_s: Optional[float]
    pending_time_limit_s: Optional[float]
    extension_refused: str
    place: Optional[int]
    reason: Optional[str]
    message: str
    estimated_start: Optional[Time]
    submitted_at: Time
    started_at: Optional[Time]
    stops_at: Optional[Time]
    ended_at: Optional[Time]
    servers: List[str]
    failed_tries: int
    preemptions: int
    cleanup: Optional[Literal["pending", "failing"]] = None
    kept_servers: List[str] = []
    held: bool = False
    ran_s: float = 0
    command: Optional[str] = None
    exit_code: Optional[int] = None
    failed_rank: Optional[int] = None
    ranks: List[str] = []
    restarts: int = 0
    max_restarts: int = 0
    array_id: Optional[str] = None
    array_name: Optional[str] = None
    after: List[str] = []
    hold: Optional[str] = None
    kept_images: List[str] = []
    gpu_hours: Dict[str, float] = {}
    activity: List[ServerActivity] = []
    maintenance_at: Optional[Time] = None
    reservation_stops_at: Optional[Time] = None
    has_slices: bool = False


class Jobs(msgspec.Struct):
    """Oldest first. Where next is set, pass it as marker for more."""

    jobs: List[Job]
    next: Optional[str] = None


class JobChange(msgspec.Struct, forbid_unknown_fields=True):
    """What is not named stays as it is."""

    held: Optional[bool] = None
    priority: Optional[Priority] = None


class Cancellation(msgspec.Struct, forbid_unknown_fields=True):
    delete_servers: bool = False


class Resumption(msgspec.Struct, forbid_unknown_fields=True):
    """Without a time limit, the job gets the whole of its last one again."""

    trust_id: Name
    time_limit_s: Optional[Seconds] = None


class Purge(msgspec.Struct, forbid_unknown_fields=True):
    """Without apply, the answer only counts."""

    older_than_s: Annotated[float, msgspec.Meta(ge=0, le=100 * LONGEST_S)]
    apply: bool = False


class Purged(msgspec.Struct):
    """A job that still has servers is kept, so that it can be resumed or tidied up."""

    jobs: int
    reservations: int
    jobs_kept: int


class ShareChange(msgspec.Struct, forbid_unknown_fields=True):
    """GPUs are by model, and what is not named stays as it is.

    0 takes a guarantee or an allowance away. user_caps is by user id, and null lifts a cap.
    """

    weight: Optional[Annotated[float, msgspec.Meta(ge=0.001, le=1_000_000)]] = None
    guaranteed: Dict[Name, Gpus] = {}
    booking_allowance: Dict[Name, Gpus] = {}
    user_caps: Dict[Name, Dict[Name, Optional[Gpus]]] = {}


class Share(msgspec.Struct):
    """GPUs are by model. booked is what the project's reservations add up to."""

    project_id: str
    weight: float
    guaranteed: Dict[str, int]
    in_use: Dict[str, int]
    booking_allowance: Dict[str, int]
    booked: Dict[str, int]
    user_caps: Dict[str, Dict[str, int]]


class Shares(msgspec.Struct):
    shares: List[Share]


class Extension(msgspec.Struct, forbid_unknown_fields=True):
    by_s: Seconds


class NewReservation(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    flavor: Name
    start: Time
    end: Time
    count: Count = 1
    availability_zone: Optional[Name] = None
    segment_size: Optional[Count] = None


class Reservation(msgspec.Struct):
    id: str
    name: str
    project_id: str
    state: ReservationState
    flavor: str
    count: int
    start: Time
    end: Time
    message: str


class Reservations(msgspec.Struct):
    """Oldest first. Where next is set, pass it as marker for more."""

    reservations: List[Reservation]
    next: Optional[str] = None


class Use(msgspec.Struct):
    """The fields that the rows are not grouped by are empty. The last four add up to gpu_hours."""

    project_id: str
    model: str
    gpus_now: int
    gpu_hours: float
    user_id: str = ""
    server_id: str = ""
    server_name: str = ""
    active_gpu_hours: float = 0
    idle_gpu_hours: float = 0
    stopped_gpu_hours: float = 0
    unknown_gpu_hours: float = 0


class Usage(msgspec.Struct):
    """gpu_hours for a time before recorded_until never changes."""

    recorded_since: Optional[Time]
    recorded_until: Optional[Time]
    rows: List[Use]


class Waits(msgspec.Struct):
    """The jobs of one project and size, which is their GPUs rounded up to a power of two."""

    project_id: str
    size: int
    waiting: int = 0
    waiting_gpus: int = 0
    longest_wait_s: float = 0
    started: int = 0
    waited_s: float = 0
    preemptions: int = 0


class Held(msgspec.Struct):
    model: str
    kind: str
    idle: int
    fenced: int


class FailingCleanup(msgspec.Struct):
    """A server of a job that has not given its GPUs back as it should."""

    job_id: str
    server_id: str
    problem: str
    since: Time


class Status(msgspec.Struct):
    """The queue as of its last decision, for the operator."""

    decider: str = ""
    decided_at: Optional[Time] = None
    waits: List[Waits] = []
    held: List[Held] = []
    idle_while_waiting: Dict[str, int] = {}
    kept_hosts: Dict[str, List[str]] = {}
    fair_share: Dict[str, float] = {}
    failing_cleanups: List[FailingCleanup] = []


def time_of(unix: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(int(unix), datetime.timezone.utc)


def optional_time(unix: float | None) -> datetime.datetime | None:
    return None if unix is None else time_of(unix)
