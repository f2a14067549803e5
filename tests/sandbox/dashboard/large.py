"""A second Horizon, to which the cloud has 1,000 hosts and 500 jobs. A sandbox cannot hold them."""

import datetime
import uuid

from nvlink_sched.cloud import reader
from nvlink_sched.queue import client, schema
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import horizon
from tests.unit.fleet import fleets

NAME = "horizon-large"
NOW = datetime.datetime.now(datetime.timezone.utc)


def snapshot():
    fleet = fleets.Builder()
    for number in range(1000):
        name = f"gpu-{number:04}"
        fleet.host(name, zone=f"az{number // 250}", cordoned=[7] * (number % 97 == 0))
        for gpus in ([0, 1, 2, 3], [4, 6], [5])[: number % 4]:
            fleet.server(f"{name}-{gpus[0]}", name, gpus)
    return fleet.snapshot(taken_at=NOW.isoformat())


def job(place):
    return schema.Job(
        **{
            **dict.fromkeys(schema.Job.__struct_fields__),
            **{"id": str(uuid.UUID(int=place)), "name": f"sweep-{place}", "place": place},
            **{"project_id": f"team-{place % 40}", "state": "waiting", "submitted_at": NOW},
            **{"flavor": "gpu.h100.x8", "count": 2, "gpus": 16, "time_limit_s": 3600},
            **{"priority": "normal", "has_slices": False},
            "message": "Enough GPUs are free, but not in the groups that the job needs.",
            "estimated_start": NOW + datetime.timedelta(minutes=place),
        }
    )


if __name__ == "__main__":
    fleet, jobs = snapshot(), [job(place) for place in range(500, 0, -1)]
    reader.read = lambda *_, **__: fleet
    client.Client.jobs = lambda *_, **__: iter(jobs)
    horizon.serve(SandboxFiles(), NAME)
