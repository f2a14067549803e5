"""The ``[nvlink]`` section of nova.conf."""

from __future__ import annotations

from oslo_config import cfg

GROUP = cfg.OptGroup("nvlink", title="NVLink-aware GPU scheduling")
_OPTS: list[cfg.Opt] = [
    # Read by nova-scheduler.
    cfg.ListOpt(
        "resource_classes",
        default=[],
        help="Resource classes to place by NVLink group even when the PCI alias does not require "
        "the CUSTOM_NVLINK trait. For clouds whose aliases are already in use: a server keeps "
        "the alias that it was created with.",
    ),
    cfg.FloatOpt(
        "weight_multiplier",
        default=1000.0,
        help="Multiplier of NVLinkWeigher. A positive value packs servers so that large groups "
        "stay whole, and a negative one spreads them. The default outweighs Nova's RAM, CPU and "
        "disk weighers. The aggregate metadata key nvlink_weight_multiplier overrides it.",
    ),
    cfg.IntOpt(
        "shortlist",
        default=2,
        min=0,
        help="Where more than 32 hosts have room, how many of those that waste least go to Nova's "
        "filters and weighers first. More follow until enough have passed, so this never causes "
        "a refusal. 0 reads and hands over every host for each request, which is slower but lets "
        "other weighers see them all.",
    ),
    cfg.FloatOpt(
        "memory_seconds",
        default=60.0,
        min=0,
        help="A scheduler worker chooses its shortlists by its last read of a large fleet. Once "
        "that is this old, the next request has it repeated in the background. At five times this "
        "age it is dropped. Each host on a shortlist is read anew, and so is the fleet before a "
        "refusal. Longer saves reads, but packs worse, as deletions go unseen. 0 reads the fleet "
        "for each request.",
    ),
    cfg.IntOpt(
        "race_attempts",
        default=8,
        min=1,
        help="How often a request is scheduled in all, when other requests take its GPUs first.",
    ),
    # Read by the nova-api middleware.
    cfg.BoolOpt(
        "refuse_early",
        default=True,
        help="Answer a server create that cannot fit with HTTP 409, instead of leaving a server "
        "in ERROR. Turn it off where something frees GPUs in response to a failed create. The "
        "middleware serves availability either way.",
    ),
    cfg.FloatOpt(
        "placement_timeout",
        default=20.0,
        min=0.1,
        help="Seconds that the middleware waits for an answer from Placement. After that a "
        "create goes on to the scheduler, and availability is answered with HTTP 503.",
    ),
    cfg.FloatOpt(
        "read_interval",
        default=5.0,
        min=0,
        max=60,
        help="Seconds that a nova-api worker lets pass between two reads of a fleet in which more "
        "than 32 hosts have a GPU free. Availability can be this old, and a create that does not "
        "fit, or that needs many hosts, can wait this long for its answer.",
    ),
    # Read by nova-compute.
    cfg.BoolOpt(
        "compute_plugin",
        default=False,
        help="Turn this project's compute part on inside the unmodified nova-compute. Without "
        "it, most moves to this host are refused, and guests get neither the mirrored PCIe layout "
        "nor their GPUs' companion functions. Other services ignore the option.",
    ),
    cfg.MultiStrOpt(
        "mediated_slices",
        default=[],
        help="For each GPU whose slices are mediated devices, JSON with the `addresses` of their "
        "parents and the `traits` that the compute part gives them. `nvlink-sched config render` "
        "writes it.",
    ),
    cfg.IntOpt(
        "max_failed_per_host",
        default=2,
        min=0,
        help="The compute part cordons a GPU or NIC that fails a guest's start, until this many of "
        "the host's are out for that reason. 0 never cordons one.",
    ),
    cfg.IntOpt(
        "max_failed_in_cloud",
        default=32,
        min=0,
        help="The same limit for the whole cloud. Hosts that fail at the same moment can each add "
        "one more.",
    ),
]


def register_opts(conf: cfg.ConfigOpts) -> None:
    conf.register_group(GROUP)
    conf.register_opts(_OPTS, group=GROUP)


def list_opts() -> list[tuple[cfg.OptGroup, list[cfg.Opt]]]:
    """The options, for oslo-config-generator."""
    return [(GROUP, list(_OPTS))]
