"""Time the queue's whole rounds on a large sandbox, and its delays on a small one.

    python -m benchmarks.queue_rounds [--only rounds|delays|sweep]

A round's CPU time is that of the queue alone, with its reads of the cloud and of its database.
"""

import argparse
import contextlib
import cProfile
import pstats
import random
import statistics
import time
import uuid

import msgspec

from benchmarks import cloning, queueing, sandboxes
from nvlink_sched.cloud import reader
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet import collector
from nvlink_sched.operations import polling
from nvlink_sched.queue import client, conf, main, schema
from nvlink_sched.queue.engine.console_reader import ConsoleReader
from nvlink_sched.queue.engine.context import Context
from nvlink_sched.queue.engine.loop import Engine
from nvlink_sched.queue.store import records, rows
from nvlink_sched.sandbox import cloud, layout

ENDED_JOBS = 100_000
QUEUE = {"queue": True, "fabric_hook": False}


def new_job(gpus, networks=None, **terms):
    return schema.NewJob("job", "", [f"gpu.h100.x{gpus}"], layout.IMAGE, networks=networks, **terms)


def time_rounds(hosts, waiting, repeats, profile):
    with sandboxes.of_one_host(**QUEUE) as sandbox:
        admin = sandbox.connect()
        for gpus in (4, 2, 1, 1):
            sandboxes.boot(admin, gpus)
        job_id = client.Client(admin).submit(new_job(1, time_limit_s=3600)).id
        sandbox.stop(cloud.QUEUE)
        cloning.clone(sandbox, "hgx-1", hosts - 1)

        with contextlib.chdir(sandbox.layout.root):
            settings = main.parse(["--config-file", str(sandbox.layout.queue_conf)])
            # Nothing answers for the copies' consoles.
            ConsoleReader._read_one = lambda _reader, _server_id: None
            database, logins, watcher = main.connect(settings)
            collector.collect_rarely()
            wait(lambda: database.take_lease("benchmark", 86400))
            context = Context(settings.queue, database, logins, "benchmark")
            add_jobs(database, job_id, watcher.view().snapshot, waiting)
            engine = Engine(context, conf.policy_settings(settings), watcher)

            def report(label):
                times = []
                for _ in range(repeats):
                    cpu, began = time.process_time(), time.monotonic()
                    engine.run_once()
                    times.append((time.process_time() - cpu, time.monotonic() - began))
                cpu, wall = (statistics.median(each) for each in zip(*times))
                print(f"{label}: {cpu:.2f} CPU s, and {wall:.1f} s with the cloud's.", flush=True)

            engine.run_once()
            time.sleep(reader.CLOCKS_DIFFER_S)
            report(f"A round on {hosts} full hosts with {waiting} waiting jobs")
            add_ended_jobs(database, job_id)
            report(f"The same beside {ENDED_JOBS:,} that have ended")
            if profile:
                with cProfile.Profile(time.thread_time) as profiler:
                    engine.run_once()
                pstats.Stats(profiler).sort_stats("cumulative").print_stats(70)


def add_jobs(database, job_id, snapshot, count):
    """Copies of one real job, in many sizes and of ten users."""
    rng = random.Random(1)
    flavors = {sum(each.aliases.values()): each for each in snapshot.flavors}
    with database.writing() as connection:
        first, body = rows.JOBS.get(connection, job_id), rows.create_body(connection, job_id)
        for number in range(count - 1):
            gpus, servers = rng.choice(queueing.SIZES)
            job = msgspec.structs.replace(
                first,
                id=str(uuid.UUID(int=number)),
                user_id=f"u{number % 10}",
                gpus=gpus * servers,
                terms=records.Terms(records.Ask([flavors[gpus]], servers), f"h{number}"),
                progress=records.Progress(rng.uniform(600, 86400)),
            )
            rows.JOBS.add(connection, job, create_body=msgspec.json.encode(body).decode())


def add_ended_jobs(database, job_id):
    with database.writing() as connection:
        closed = {"phase": records.Phase.ENDED, "is_open": False, "trust_id": None}
        first = rows.JOBS.get(connection, job_id)
        for number in range(ENDED_JOBS):
            rows.JOBS.add(connection, msgspec.structs.replace(first, id=f"e{number}", **closed))


def wait(probe):
    """``polling.until`` pauses for up to five seconds, which is more than the delays here."""
    while not (found := probe()):
        time.sleep(0.05)
    return found


def time_delays(repeats):
    """A create counts from when Nova lists its server."""
    with sandboxes.of_one_host(**QUEUE) as sandbox:
        admin, rng = sandbox.connect(), random.Random(1)
        queue = client.Client(admin)

        def new_server():
            return next((s for s in admin.compute.servers(details=False) if s.name == "job"), None)

        def has_free_gpus():
            query = "/resource_providers?resources=CUSTOM_GPU_H100:1"
            return admin.placement.get(query, microversion="1.36").json()["resource_providers"]

        def end(job):
            queue.cancel(job.id, delete_servers=True)
            wait(lambda: not new_server() and has_free_gpus())
            time.sleep(rng.uniform(11, 21))

        submits, frees = [], []
        time.sleep(11)
        for _ in range(repeats):
            job = queue.submit(new_job(8))
            began = time.monotonic()
            wait(new_server)
            submits.append(time.monotonic() - began)
            end(job)

            blocker, job = sandboxes.boot(admin, 8), queue.submit(new_job(8))
            time.sleep(rng.uniform(3, 13))
            admin.compute.delete_server(blocker)
            wait(has_free_gpus)
            began = time.monotonic()
            wait(new_server)
            frees.append(time.monotonic() - began)
            end(job)
    for label, found in (("A submit on an idle cloud", submits), ("GPUs coming free", frees)):
        print(f"{label}: {statistics.median(found):.1f} s to the create, at most {max(found):.1f}.")


def time_sweep(jobs):
    """The hosts are copies, and build nothing. So this ends when each server has a host."""
    with sandboxes.of_one_host(**QUEUE, neutron=True) as sandbox:
        admin = sandbox.connect()
        (network,) = admin.network.networks()
        admin.network.update_quota(admin.current_project_id, ports=-1)
        cloning.clone(sandbox, "hgx-1", jobs // 4 + 8)
        cell = cloning.engine(sandbox, "nova_cell1")

        def scheduled():
            with cell.connect() as connection:
                return connection.exec_driver_sql("SELECT count(*) FROM instances").scalar()

        def timed(label, launch):
            sandboxes.wait_until_idle(sandbox)
            cpu, before, began = sandboxes.cpu_seconds(sandbox), scheduled(), time.monotonic()
            count = launch()
            polling.until(lambda: scheduled() >= before + count, 3600)
            rate = count / (time.monotonic() - began)
            used = (sandboxes.cpu_seconds(sandbox) - cpu).most_common(8)
            parts = ", ".join(f"{name} {seconds / count:.2f}" for name, seconds in used)
            print(f"{label}: {rate:.2f} servers a second. CPU s for each: {parts}.", flush=True)

        def directly():
            flavor = admin.compute.find_flavor("gpu.h100.x1").id
            image = admin.image.find_image(layout.IMAGE).id
            fields = {"image_id": image, "networks": [{"uuid": network.id}]}
            Calls(admin).each(
                lambda _: admin.compute.create_server(name="s", flavor_id=flavor, **fields),
                range(jobs),
            )
            return jobs

        def as_a_sweep():
            client.Client(admin).submit(new_job(1, [network.id], command="true", array=f"1-{jobs}"))
            return jobs

        timed(f"{jobs} direct creates from eight clients", directly)
        timed(f"A sweep of {jobs} jobs", as_a_sweep)


def run():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("rounds", "delays", "sweep"))
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--sweep", type=int, default=500, metavar="JOBS")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="of one more round")
    args = parser.parse_args()
    if args.only in (None, "rounds"):
        time_rounds(args.hosts, args.jobs, args.repeats, args.profile)
    if args.only in (None, "delays"):
        time_delays(args.repeats)
    if args.only in (None, "sweep"):
        time_sweep(args.sweep)


if __name__ == "__main__":
    run()
