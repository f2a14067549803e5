"""Time Horizon's pages under uWSGI, on a large sandbox: python -m benchmarks.horizon

It needs Debian's uwsgi-core, uwsgi-plugin-python3 and memcached, and the package pymemcache. The
sandbox's Python must be Debian's too. A page counts until Chromium has loaded it.
"""

import argparse
import contextlib
import getpass
import statistics
import subprocess
import sys
import time

from benchmarks import cloning, queue_rounds, sandboxes
from nvlink_sched.queue import client, main
from nvlink_sched.sandbox import cloud
from tests.sandbox import base
from tests.sandbox.dashboard import browser
from tests.sandbox.dashboard.browser import FLEET, PROJECT

WORKERS = 4
OF_THE_FLEET = (
    *("", "?colour=project", "?colour=activity", "hosts/", "hosts/hgx-1/", "capacity/"),
    *("findings/", "holds/", "maintenance/", "timeline/", "queue/", "jobs/", "reservations/"),
    "shares/",
)
OF_A_PROJECT = ("", "servers/", "jobs/", "jobs/past/", "reservations/")


def start_uwsgi(sandbox, stack):
    state, memcached_port = sandbox.state, sandbox.reserve_port()
    state.ports["uwsgi"] = sandbox.reserve_port()
    sandbox.layout.save(state)
    memcached = subprocess.Popen(
        ["memcached", "-u", getpass.getuser(), "-l", "127.0.0.1", "-p", str(memcached_port)]
    )
    stack.callback(memcached.wait)
    stack.callback(memcached.terminate)
    program = (
        f"uwsgi --plugin python3 --master --die-on-term --processes {WORKERS} --enable-threads "
        f"--http11-socket 127.0.0.1:{state.ports['uwsgi']} --buffer-size 65535 "
        "--add-header Connection:close --module benchmarks.horizon_wsgi"
    )
    environment = {"PYTHONPATH": str(base.ROOT), "NVLINK_MEMCACHED": f"127.0.0.1:{memcached_port}"}
    sandbox.run_program("uwsgi", [*program.split(), "--virtualenv", sys.prefix], environment)


def fill(sandbox, hosts, jobs):
    """Full hosts with four servers each, and waiting jobs. Returns the id of one job."""
    admin = sandbox.connect()
    for gpus in (4, 2, 1, 1):
        sandboxes.boot(admin, gpus)
    member = client.Client(sandbox.connect(base.ALICE))
    job_id = member.submit(queue_rounds.new_job(1, time_limit_s=3600)).id
    sandbox.stop(cloud.QUEUE, "horizon")
    with contextlib.chdir(sandbox.layout.root):
        settings = main.parse(["--config-file", str(sandbox.layout.queue_conf)])
        database, _, watcher = main.connect(settings)
        queue_rounds.add_jobs(database, job_id, watcher.view().snapshot, jobs)
    cloning.clone(sandbox, "hgx-1", hosts - 1)
    sandbox.start(cloud.QUEUE)
    began = time.time()
    base.wait_for(
        lambda: (at := client.Client(admin).status().decided_at) and at.timestamp() > began,
        "the queue's first decision",
        1800,
    )
    return job_id


def time_page(visitor, path, repeats):
    times = []
    for _ in range(repeats):
        began = time.monotonic()
        visitor.open(path)
        times.append(time.monotonic() - began)
    notes = " ".join(visitor.notes)[:100]
    print(
        f"{statistics.median(times):6.1f} s, at most {max(times):5.1f}  {path}  {notes}", flush=True
    )


def run():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        parts = {**queue_rounds.QUEUE, "horizon": True}
        sandbox = stack.enter_context(sandboxes.of_one_host(**parts))
        start_uwsgi(sandbox, stack)
        chromium = browser.launch(stack.callback)
        admin, alice = (browser.Visitor(chromium, sandbox, u, "uwsgi") for u in ("admin", "alice"))
        job_id = fill(sandbox, args.hosts, args.jobs)

        admin.page.set_default_timeout(1_800_000)
        print("The first read of the fleet:")
        time_page(admin, FLEET, 1)
        print(f"Then, with {admin.page.locator('.nvlink-host').count()} hosts on the map:")
        for path in OF_THE_FLEET:
            time_page(admin, FLEET + path, args.repeats)
        admin.page.goto("about:blank")
        for path in (*OF_A_PROJECT, f"jobs/{job_id}/"):
            time_page(alice, PROJECT + path, args.repeats)


if __name__ == "__main__":
    run()
