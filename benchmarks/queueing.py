"""Time one decision of the queue, and see how GPU time follows shares.

    python -m benchmarks.queueing [--only decision|shares]

A decision starts from a snapshot and the jobs' records, and ends with each job's place, reason and
estimate.
"""

import argparse
import functools
import random
import statistics
import tempfile

import msgspec

from benchmarks import timing
from nvlink_sched.queue import conf, watcher
from nvlink_sched.queue.engine.run_history import RunHistory
from nvlink_sched.queue.engine.snapshot import QueueSnapshot
from nvlink_sched.queue.policy import decide, outlook
from nvlink_sched.queue.policy.settings import Project, Weights
from nvlink_sched.queue.simulate import replay, summary
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.database import Database
from tests.unit.fleet import fleets
from tests.unit.queue import clusters
from tests.unit.queue.clusters import NOW

SIZES = ((1, 1), (1, 1), (2, 1), (4, 1), (8, 1), (8, 2), (8, 4), (8, 16))
"""GPUs of a server, and servers."""
ENDED_JOBS = 100_000
FLEETS = (("70% full", 0.6, 0), ("full", 1, 0), ("full, half preemptible", 1, 0.5))


def jobs_of(snapshot, waiting, preemptible):
    """Each server has a job, four in five with a time limit. Fifty projects have waiting jobs."""
    rng = random.Random(1)

    def job(name, flavor, count, **progress):
        terms = records.Terms(records.Ask([flavor], count), "hint")
        owner, since = f"p{rng.randrange(50)}", NOW - rng.uniform(0, 86400)
        progress = records.Progress(rng.uniform(600, 86400), running_since=NOW - 600, **progress)
        gpus = count * sum(flavor.aliases.values())
        return records.JobRecord(name, name, owner, "user", name, since, gpus, terms, progress)

    running = [job(each.id, each.flavor, 1, servers=[each.id]) for each in snapshot.servers]
    for each in running:
        each.phase, each.terms.preemptible = records.Phase.RUNNING, rng.random() < preemptible
        if rng.random() < 0.2:
            each.progress.time_limit_s = None
    sizes = (rng.choice(SIZES) for _ in range(waiting))
    return running + [
        job(f"j{n}", fleets.flavor(gpus), count) for n, (gpus, count) in enumerate(sizes)
    ]


def decision(snapshot, jobs, settings, history):
    queue = QueueSnapshot(watcher.View(snapshot, (), 0), jobs, settings, NOW, history)
    waiting = [queue.waiting(job) for job in jobs if job.phase in records.IN_LINE]
    made = decide.decide(queue.state, waiting, {f"p{n}": Project(usage=n) for n in range(50)})
    told = outlook.of(queue.state, made, Weights())
    victims = sum(len(each.plan.victims) for each in made.planned_starts)
    return f"{len(made.starts)} start, {len(told)} wait, {victims} are preempted"


def report(label, call, repeats):
    runs = [timing.measure(call, 60) for _ in range(repeats)]
    cpu = statistics.median(each["cpu_s"] for each in runs)
    print(f"{label}: {cpu:.2f} CPU s. {runs[0]['result']}.", flush=True)


def time_decisions(hosts, waiting, repeats):
    settings = conf.load([])
    for label, load, preemptible in FLEETS:
        rng, cloud = random.Random(1), fleets.Builder()
        for number in range(hosts):
            fleets.scatter(cloud.host(f"h{number}"), f"h{number}", rng, load)
        snapshot = cloud.snapshot()
        jobs = jobs_of(snapshot, waiting, preemptible)
        history = RunHistory(settings.queue)
        history.follow(jobs)
        call = functools.partial(decision, snapshot, jobs, settings.queue, history)
        report(f"{hosts} hosts, {label}", call, repeats)

    with tempfile.TemporaryDirectory() as folder:
        settings.set_override("connection", f"sqlite:///{folder}/queue.sqlite", "database")
        database = Database(settings)
        database.upgrade()
        with database.writing() as connection:
            for job in jobs:
                rows.JOBS.add(connection, job)

        def read():
            with database.reading() as connection:
                rows.job_totals(connection)
                return f"{len(rows.JOBS.find(connection, rows.JOB_IS_OPEN))} jobs"

        report("Reading them from SQLite", read, repeats)
        with database.writing() as connection:
            for number in range(ENDED_JOBS):
                closed = {"phase": records.Phase.ENDED, "is_open": False, "trust_id": None}
                rows.JOBS.add(
                    connection, msgspec.structs.replace(jobs[0], id=f"e{number}", **closed)
                )
        report(f"The same beside {ENDED_JOBS:,} that have ended", read, repeats)


def follow_shares(hosts=8, days=14):
    cluster = clusters.hgx(hosts)
    entries = clusters.saturating("ab", cluster.gpus, days, seed=1)
    without_limits = [each._replace(limit=None) for each in entries]
    for share in (1, 2, 3, 9):
        teams = {"a": Project(weight=share)}
        results = (
            replay.Replay(cluster, decide.decide, teams).run(each)
            for each in (entries, without_limits)
        )
        had, unlimited = (summary.by_team("", each)[0].contended_percent for each in results)
        owed = f"Shares {share}:1. Owed {share / (share + 1):.1%}"
        print(f"{owed}, had {had}%, and {unlimited}% without time limits.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("decision", "shares"))
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if args.only != "shares":
        time_decisions(args.hosts, args.jobs, args.repeats)
    if args.only != "decision":
        follow_shares()


if __name__ == "__main__":
    main()
