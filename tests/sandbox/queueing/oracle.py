"""Judge a cloud by what Nova, Placement and Glance show, and by what its members have asked for.

Each check gives a sentence for each breach that it finds.
"""

import collections
import datetime

from nvlink_sched.model import holds, specs, traits
from nvlink_sched.queue import client
from tests.sandbox.queueing import actors
from tests.sandbox.queueing.steps import SHELVED


def job_name(server):
    return server["name"].partition("-")[0]


def described(server):
    fields = ("id", "name", "status", "OS-EXT-STS:task_state", "OS-EXT-STS:power_state", "locked")
    return " ".join(str(server[field]) for field in fields)


class Oracle:
    def __init__(self, test, wishes):
        self.test, self.admin, self.wishes = test, test.admin, wishes
        self.since = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
        self.past_bill = None

    def servers(self, **query):
        query = {"all_tenants": 1, **query}
        reply = self.admin.compute.get("/servers/detail", params=query, microversion="2.87")
        return reply.json()["servers"]

    def images(self):
        """Those that were made of servers."""
        listed = self.admin.image.get("/images", params={"visibility": "all", "limit": 1000})
        return [each for each in listed.json()["images"] if "instance_uuid" in each]

    def placement(self, path):
        return self.admin.placement.get(path, microversion="1.36").json()

    def gpu_providers(self):
        return self.placement(f"/resource_providers?required={traits.MANAGED}")[
            "resource_providers"
        ]

    def gpus_in_placement(self):
        """By server. The GPUs that a resize leaves are held by its migration."""
        moves = self.admin.compute.get("/os-migrations", microversion="2.87").json()["migrations"]
        owners = {each["uuid"]: each["instance_uuid"] for each in moves}
        found = collections.Counter()
        for provider in self.gpu_providers():
            held = self.placement(f"/resource_providers/{provider['uuid']}/allocations")
            for consumer, own in held["allocations"].items():
                found[owners.get(consumer, consumer)] += sum(own["resources"].values())
        return found

    def losses(self):
        """Nothing is lost: a disk is destroyed only when its owner asked for that."""
        wishes, images = self.wishes, self.images()
        for server in self.servers(**{"changes-since": self.since.isoformat()}):
            key, job = server["id"], job_name(server)
            if server["status"] == "DELETED" and server["OS-SRV-USG:launched_at"]:
                if key in wishes.locked_by_admin:
                    yield f"Deleted past an administrator's lock: {described(server)}"
                if key not in wishes.deleted and job not in wishes.jobs_that_delete:
                    yield f"Deleted unasked: {described(server)}"
            elif server["status"] == SHELVED and not server["OS-EXT-STS:task_state"]:
                may_discard = key in wishes.shelved or job in wishes.jobs_that_discard
                if server["flavor"]["ephemeral"] and not may_discard:
                    yield f"Its ephemeral disk was destroyed unasked: {described(server)}"
                saved = [
                    (each["owner"], each["status"])
                    for each in images
                    if each.get("instance_uuid") == key and each["name"].endswith("-shelved")
                ]
                if (server["tenant_id"], "active") not in saved and key not in wishes.lost_an_image:
                    yield f"Its owner has no image of its disk: {described(server)} {saved}"

    def gpus_not_given_back(self):
        """GPUs come back: once its jobs are over, a project has only what it took for itself."""
        held, wishes = self.gpus_in_placement(), self.wishes
        for job in self.test.queue.jobs(all_projects="true"):
            yield f"Not over: {job}"
        for server in self.servers():
            key, flavor = server["id"], server["flavor"]
            is_direct = server["name"].startswith("direct") or server["name"].endswith("-copy")
            is_taken_back = key in wishes.unshelved or (
                flavor["ephemeral"] and key in wishes.started
            )
            is_own = (is_direct or is_taken_back) and not specs.is_queue_only(flavor["extra_specs"])
            is_kept_for_its_disk = flavor["ephemeral"] and server["status"] == "SHUTOFF"
            if held[key] and not (is_own or is_kept_for_its_disk):
                yield f"Still has {held[key]} GPUs: {described(server)}"
        for image in self.images():
            server_id = image["instance_uuid"]
            is_empty = image["name"].endswith("-shelved") and image["status"] != "active"
            if is_empty and server_id not in wishes.shelved:
                yield f"An empty image is left of server {server_id}."

    def closures(self):
        """Nobody closes the cloud: a waiting job's hold ends, and bookings stay within bounds."""
        for name in self.placement(f"/traits?name=startswith:{traits.HOLD}&associated=true")[
            "traits"
        ]:
            if holds.parse(name)[0].kind is holds.Kind.WAITING:
                yield f"GPUs are held for a waiting job: {name}"
        booked = collections.Counter()
        for each in self.test.queue.reservations(all_projects="true"):
            is_slice = each.flavor == actors.SLICE
            model, gpus = ("h100-1g-10gb", 1) if is_slice else ("h100", int(each.flavor[1:]))
            booked[each.project_id, model] += gpus * (each.state not in client.OVER)
        for (project, model), gpus in booked.items():
            if gpus > actors.ALLOWANCE[model]:
                yield f"Project {project} has booked {gpus} {model}."

    def billing_errors(self):
        """The ledger has what Placement holds, but for stopped servers that await their cleanup."""
        bookings = {
            each.id for each in self.test.queue.reservations(all_projects="true", all="true")
        }
        billed, held = self.test.billed(), self.gpus_in_placement()
        failing = {
            each.server_id: each.problem for each in self.test.queue.status().failing_cleanups
        }
        for key in {*billed, *held} - bookings:
            is_excused = failing.get(key) in ("stuck", "failing") and key not in billed
            if billed.get(key, 0) != held[key] and not is_excused:
                yield f"Server {key} holds {held[key]} GPUs, and pays for {billed.get(key, 0)}."

    def changes_to_the_past(self):
        """No figure of the ledger changes once it is recorded."""

        def hours(until):
            rows = self.test.queue.usage(self.since, until, "server", None).rows
            return {(row.server_id, row.model): row.gpu_hours for row in rows if row.gpu_hours}

        if self.past_bill and hours(self.past_bill[0]) != self.past_bill[1]:
            yield f"The ledger up to {self.past_bill[0]} has changed."
        until = self.test.queue.usage(self.since, self.since, "project", None).recorded_until
        self.past_bill = (until, hours(until))
