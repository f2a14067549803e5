"""The story that ``demo --queue`` tells: a job waits for a whole host, and nobody takes it."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from nvlink_sched.sandbox import demo
from nvlink_sched.sandbox.cloud import Sandbox
from nvlink_sched.sandbox.layout import IMAGE

Run = Callable[[str, str], Sequence[Mapping[str, Any]]]
"""Runs a command line as an entry of clouds.yaml, and gives its rows."""

_OPERATOR, _ALICE, _BOB = "sandbox", "sandbox-alice", "sandbox-bob"


def tell(sandbox: Sandbox, say: Callable[[str], None], run: Run) -> bool:
    """Whether the job got a whole host, by its guest's XML."""

    def command(cloud: str, line: str) -> Sequence[Mapping[str, Any]]:
        who = "operator" if cloud == _OPERATOR else cloud.rpartition("-")[2]
        say(f"\n  {who}$ nvlink-sched {line}")
        return run(cloud, line)

    def job() -> Mapping[str, Any]:
        return run(_ALICE, "job show train")[0]

    def where(server_id: str) -> tuple[str, int]:
        (guest,) = (each for each in sandbox.guests() if each.id == server_id)
        return guest.host, len(guest.addresses)

    say("\n1. Two hosts have eight GPUs each. Small servers are on both.")
    for host, count in (("hgx-1", 1), ("hgx-2", 2), ("hgx-2", 1)):
        demo.boot(sandbox.connect(), f"old-{host}-x{count}", count, host=host)
        say(f"  {host} has a server with {count} GPU{'s' * (count > 1)}.")

    say("\n2. Alice needs all eight GPUs of one host, so her job waits.")
    is_real = sandbox.state.real_guests
    work = "--command 'nvidia-smi -L'" if is_real else "--no-network"
    command(_ALICE, f"job submit train --gpus 8 --image {IMAGE} {work} --time-limit 8h")
    demo.wait(lambda: bool(job()["place"]), "the queue to decide")
    say("  It is {state}, in place {place}. {message}".format(**job()))

    say("\n3. The operator sees the demand, and what is kept for it.")
    for row in command(_OPERATOR, "queue show"):
        kept = ", ".join(row["kept_hosts"])
        say(f"  {row['project']}'s {row['name']} waits for {row['gpus']} GPUs. Kept: {kept}.")

    say("\n4. Bob boots a single GPU without the queue. The kept host is closed to him.")
    single = demo.boot(sandbox.connect(_BOB), "single", 1)
    say(f"  It lands on {where(single)[0]}.")

    say("\n5. The operator empties the kept host. Its last GPU is fenced, so nobody slips in.")
    for row in command(_OPERATOR, f"defrag --for {demo.flavor_name(8)} --apply"):
        say(f"  {row['server']} has {row['status']} from {row['source']} to {row['destination']}.")

    say("\n6. The job starts.")
    demo.wait(lambda: job()["state"] not in ("waiting", "starting"), "the job to start")
    placed = [where(each) for each in job()["servers"]]
    for host, gpus in placed:
        say(f"  Its guest's XML has {gpus} GPUs of {host}. It stops at {job()['stops_at']}.")
    if is_real:
        say("\n7. Its guest boots and runs the command. The job then ends, and frees the host.")
        command(_ALICE, "job logs train --follow")
        say("  It has {state}. {message}".format(**job()))
    return [gpus for _, gpus in placed] == [8]
