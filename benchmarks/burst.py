"""Time a burst of creates on MariaDB and RabbitMQ: python -m benchmarks.burst

The cloud is a sandbox with two scheduler workers, whose one host is copied in the databases. A
launch is timed from its POST until nova-conductor has its host. The copies build nothing.
"""

import argparse
import collections
import concurrent.futures
import os
import random
import statistics
import time

import oslo_messaging
import sqlalchemy as sa
from openstack import exceptions as sdk
from oslo_config import cfg

from benchmarks import cloning, sandboxes
from nvlink_sched.sandbox import layout

MIX = {1: 50, 2: 25, 4: 15, 8: 10}
CLIENTS = 32
LAST_GROUPS = 8
PATIENCE_S = 1800


def report_no_servers(sandbox, hosts):
    """As each nova-compute does. Without it, a scheduler asks the database about every host."""
    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), sandbox.state.transport_url)
    target = oslo_messaging.Target(exchange="nova", topic="scheduler", version="4.2", fanout=True)
    schedulers = oslo_messaging.get_rpc_client(transport, target)
    # The first report makes a scheduler look, and the second makes it believe what it saw.
    for host in [*hosts, *hosts]:
        schedulers.cast({"is_admin": True}, "sync_instance_info", host_name=host, instance_uuids=[])
    transport.cleanup()


def burst(sandbox, label, flavors):
    cloud = sandbox.connect()
    image = cloud.image.find_image(layout.IMAGE).id
    cells = {name: cloning.engine(sandbox, name) for name in ("nova_cell0", "nova_cell1")}
    posted, settled, where = {}, {}, {}

    def create(flavor):
        began = time.monotonic()
        server = cloud.compute.create_server(
            name="s", flavor_id=flavor, image_id=image, networks="none"
        )
        posted[server.id] = began

    sandboxes.wait_until_idle(sandbox)
    cpu, began = sandboxes.cpu_seconds(sandbox).total(), time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        creates = pool.map(create, flavors)
        while len(posted.keys() & settled.keys()) < len(flavors):
            if time.monotonic() - began > PATIENCE_S:
                list(creates)
                raise SystemExit(f"{label}: some servers were never scheduled.")
            time.sleep(0.25)
            # nova-conductor writes a server to its host's cell, or to cell0 if it was refused.
            for name, engine in cells.items():
                with engine.connect() as db:
                    for server in db.execute(sa.text("SELECT uuid FROM instances")).scalars():
                        settled.setdefault(server, time.monotonic())
                        where[server] = name

    waits = [settled[server] - start for server, start in posted.items()]
    took = max(map(settled.get, posted)) - began
    refused = collections.Counter(map(where.get, posted))["nova_cell0"]
    print(
        f"{label:14}{len(flavors) / took:6.2f} a second, median {statistics.median(waits):6.1f} s, "
        f"95th percentile {statistics.quantiles(waits, n=20)[-1]:6.1f} s, {refused} refused, "
        f"{sandboxes.cpu_seconds(sandbox).total() - cpu:.0f} CPU s in the cloud",
        flush=True,
    )
    sandboxes.wait_until_idle(sandbox)
    with cells["nova_cell0"].connect() as db:
        faults = db.execute(sa.text("SELECT instance_uuid, message FROM instance_faults"))
        reasons = collections.Counter(message for server, message in faults if server in posted)
    for reason, count in reasons.most_common(3):
        print(f"{count:6} refused with: {reason}", flush=True)


def fill_the_last_groups(sandbox, whole_host):
    """Count how creates that no longer fit are refused, while most hosts have seven GPUs free."""
    cloud = sandbox.connect()
    image = cloud.image.find_image(layout.IMAGE).id
    query = "/resource_providers?resources=CUSTOM_GPU_H100:1"
    listed = cloud.placement.get(query, microversion="1.36").json()["resource_providers"]
    gpus = list({each["root_provider_uuid"]: each["uuid"] for each in listed}.values())
    owner = {"project_id": "others", "user_id": "others"}
    for gpu in gpus:
        claim = {"allocations": {gpu: {"resources": {"CUSTOM_GPU_H100": 1}}}, **owner}
        cloud.placement.put(f"/allocations/{gpu}", json=claim, microversion="1.12")

    def create(_number):
        try:
            server = cloud.compute.create_server(
                name="s", flavor_id=whole_host, image_id=image, networks="none"
            )
        except sdk.ConflictException:
            return "409"
        while True:
            for name, outcome in (("nova_cell0", "ERROR"), ("nova_cell1", "placed")):
                with cells[name].connect() as db:
                    query = sa.text("SELECT 1 FROM instances WHERE uuid = :id")
                    if db.execute(query, {"id": server.id}).first():
                        return outcome
            time.sleep(0.1)

    cells = {name: cloning.engine(sandbox, name) for name in ("nova_cell0", "nova_cell1")}
    for clients in (1, 4, CLIENTS):
        for _ in range(LAST_GROUPS):
            cloud.placement.delete(f"/allocations/{gpus.pop()}")
        with concurrent.futures.ThreadPoolExecutor(clients) as pool:
            outcomes = collections.Counter(pool.map(create, range(CLIENTS)))
        print(f"{CLIENTS} creates for {LAST_GROUPS} hosts, {clients} at a time: {dict(outcomes)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--launches", type=int, default=256)
    parser.add_argument("--only", choices=("ours", "stock", "last-groups"))
    args = parser.parse_args()
    with sandboxes.of_one_host(production=True) as sandbox:
        compute = sandbox.connect().compute
        ours = [compute.find_flavor(f"gpu.h100.x{size}").id for size in MIX]
        plain = compute.create_flavor(name="plain", ram=512, vcpus=1, disk=1).id
        report_no_servers(sandbox, cloning.clone(sandbox, "hgx-1", args.hosts - 1))
        if args.only == "last-groups":
            fill_the_last_groups(sandbox, ours[-1])
        if args.only in (None, "ours"):
            mixed = random.Random(1).choices(ours, list(MIX.values()), k=args.launches)
            burst(sandbox, "with GPUs", mixed)
        if args.only in (None, "stock"):
            burst(sandbox, "without GPUs", [plain] * args.launches)
    print(f"{args.hosts} hosts, {args.launches} launches, {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
