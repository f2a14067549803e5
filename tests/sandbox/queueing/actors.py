"""Members, an administrator and failures, which do random things to a cloud with a queue.

They wait for nothing, so their operations meet the queue's at any moment. What they remember is
only what they have asked for.
"""

import collections
import contextlib
import dataclasses

from openstack import exceptions as sdk

from nvlink_sched import exceptions
from nvlink_sched.model import specs
from nvlink_sched.queue import client, schema
from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.sandbox import base

SLICE = "gpu.h100.1g.10gb"
ALLOWANCE = {"h100": 4, "h100-1g-10gb": 2}
WHOLE = ("x1", "x2", "x4", "x8", "scratch")
GLANCE_FAULTS = ("403 POST /v2/images$", "413 PUT /v2/images/.*/file", "403 .* /v2/images")

ACTIONS_BY_STATUS = {
    "ACTIVE": ("os-stop", "reboot", "pause", "rescue", "createImage", "resize", "shelve"),
    "SHUTOFF": ("os-start", "rescue", "createImage", "resize", "shelve"),
    "PAUSED": ("unpause", "createImage"),
    "RESCUE": ("unrescue",),
    "VERIFY_RESIZE": ("confirmResize", "revertResize"),
    "SHELVED_OFFLOADED": ("unshelve",),
}
WEIGHTS = {
    **{"submit": 16, "cancel": 3, "resume": 6, "extend": 1, "launch": 1, "book": 1, "unbook": 1},
    **{"act": 30, "lock": 2, "unlock": 3, "delete": 3, "copy_hint": 2},
    **{"delete_image": 2, "delete_trust": 0.7, "lock_as_admin": 1.5, "unlock_as_admin": 1.5},
    **{"guarantee": 1.5, "hold_or_prioritize": 2},
    **{"lose_host": 1, "kill_compute": 0.2, "revive_host": 6},
    **{"break_glance": 1, "mend_glance": 6, "kill_queue": 0.4},
}


@dataclasses.dataclass
class Wishes:
    """What the oracle may know. Servers go by id, and jobs by name."""

    deleted: set = dataclasses.field(default_factory=set)
    shelved: set = dataclasses.field(default_factory=set)
    unshelved: set = dataclasses.field(default_factory=set)
    started: set = dataclasses.field(default_factory=set)
    lost_an_image: set = dataclasses.field(default_factory=set)
    locked_by_admin: set = dataclasses.field(default_factory=set)
    jobs_that_delete: set = dataclasses.field(default_factory=set)
    jobs_that_discard: set = dataclasses.field(default_factory=set)


class Actors:
    def __init__(self, test, rng):
        self.test, self.rng, self.wishes = test, rng, Wishes()
        self.done, self.refused = collections.Counter(), collections.Counter()
        self.flavors = {each.name: each.id for each in test.admin.compute.flavors()}
        self.queues = {
            name: client.Client(test.connections[name]) for name in (base.ALICE, base.BOB)
        }
        self.jobs = {name: [] for name in self.queues}
        self.glance_rule = test.sandbox.layout.failing_requests("glance")
        self.down, self.killed, self.names = set(), set(), 0

    def step(self):
        """One operation that was sent, whether the cloud took it or refused it."""
        while True:
            (name,) = self.rng.choices(list(WEIGHTS), WEIGHTS.values())
            self.member = self.rng.choice(sorted(self.queues))
            self.cloud, self.queue = self.test.connections[self.member], self.queues[self.member]
            try:
                self.done[getattr(self, name)() or name] += 1
            except IndexError:  # There is nothing to choose from.
                continue
            except (sdk.HttpException, exceptions.Error):
                self.refused[name] += 1
            return

    def mend_everything(self):
        self.glance_rule.unlink(missing_ok=True)
        for host in sorted(self.down):
            self._revive(host)
        for member in self.queues:
            self._guarantee(member, 0)
        for job in self.test.queue.jobs(all_projects="true"):
            if job.held:
                with contextlib.suppress(exceptions.DoesNotFit):
                    self.test.queue.change(job.id, schema.JobChange(held=False))

    def _name(self, kind):
        self.names += 1
        return f"{kind}{self.names}"

    def _servers(self):
        listed = self.cloud.compute.get("/servers/detail", microversion="2.87").json()["servers"]
        return sorted(listed, key=lambda each: each["name"])

    def _server(self):
        """Mostly one that has GPUs."""
        servers = self._servers()
        on_hosts = [each for each in servers if each["status"] != "SHELVED_OFFLOADED"]
        return self.rng.choice(on_hosts if on_hosts and self.rng.random() < 0.75 else servers)

    def _job(self):
        return self.rng.choice(self.jobs[self.member][-8:])

    def _post(self, path, body, cloud=None):
        response = (cloud or self.cloud).compute.post(path, json=body, microversion="2.87")
        sdk.raise_from_response(response)

    def submit(self):
        rng, name = self.rng, self._name("job")
        live = list(self.queue.jobs())
        if len(live) >= 5:
            raise IndexError
        bookings = [each for each in self.queue.reservations() if each.state == "active"]
        flavor = rng.choice([*WHOLE, "x2", "x4", "batch", "batch", SLICE])
        terms = {"count": rng.choice({"x8": (1,), "x4": (1, 2)}.get(flavor, (1, 2, 3)))}
        if bookings and rng.random() < 0.3:
            flavor, terms = bookings[0].flavor, {"reservation_id": bookings[0].id}
        job = self.test.new_job(
            flavor,
            name,
            time_limit_s=rng.choice((None, None, None, 3, 10)),
            priority=rng.choice(("low", "normal")),
            preemptible=rng.random() < 0.5,
            delete_servers=rng.random() < 0.25,
            discard_ephemeral=flavor == "scratch" and rng.random() < 0.7,
            **terms,
        )
        self.wishes.jobs_that_delete.update([name] * job.delete_servers)
        self.wishes.jobs_that_discard.update([name] * job.discard_ephemeral)
        self.jobs[self.member].append(self.queue.submit(job))

    def cancel(self):
        job, deletes = self._job(), self.rng.random() < 0.4
        self.wishes.jobs_that_delete.update([job.name] * deletes)
        self.queue.cancel(job.id, deletes)

    def resume(self):
        recent = (self.queue.job(each.id) for each in self.jobs[self.member][-6:])
        over = [job for job in recent if job.state in client.OVER and job.servers]
        self.queue.resume(self.rng.choice(over).id, self.rng.choice((2, 6)))

    def extend(self):
        self.queue.extend(self._job().id, 3)

    def launch(self):
        self._create(self._name("direct"), self.flavors[self.rng.choice(["x1", "x2", SLICE])], {})

    def copy_hint(self):
        server = self._server()
        shown = self.cloud.compute.get(f"/servers/{server['id']}", microversion="2.100")
        sdk.raise_from_response(shown)
        hint = shown.json()["server"]["scheduler_hints"].get(specs.HOLD_HINT, [])[0]
        flavor = self.flavors[server["flavor"]["original_name"]]
        with contextlib.suppress(sdk.ConflictException):
            self._delete(server)
        self._create(f"{server['name']}-copy", flavor, {specs.HOLD_HINT: hint})

    def _create(self, name, flavor_id, hints):
        server = {"name": name, "flavorRef": flavor_id, "imageRef": self.test.image}
        self._post(
            "/servers", {"server": {**server, "networks": "none"}, "os:scheduler_hints": hints}
        )

    def book(self):
        flavor, ahead_s = self.rng.choice(["x2", "x4", SLICE]), self.rng.choice((0, 0, 10, 86400))
        self.queue.reserve(self.test.new_reservation(flavor, ahead_s, length_s=40))

    def unbook(self):
        self.queue.delete_reservation(self.rng.choice(list(self.queue.reservations())).id)

    def act(self):
        server = self._server()
        is_futile = server["locked"] or server["OS-EXT-STS:task_state"]
        if is_futile and self.rng.random() < 0.9:
            raise IndexError
        action = self.rng.choice(ACTIONS_BY_STATUS.get(server["status"], ()))
        bodies = {
            "reboot": {"type": "HARD"},
            "createImage": {"name": "snapshot"},
            "resize": {"flavorRef": self.flavors[self.rng.choice(WHOLE)]},
        }
        remembered = {"shelve": "shelved", "unshelve": "unshelved"}.get(action, "started")
        getattr(self.wishes, remembered).add(server["id"])
        self._post(f"/servers/{server['id']}/action", {action: bodies.get(action)})
        return action

    def lock(self):
        self._post(f"/servers/{self._server()['id']}/action", {"lock": None})

    def unlock(self):
        locked = [each for each in self._servers() if each["locked"]]
        self._post(f"/servers/{self.rng.choice(locked)['id']}/action", {"unlock": None})

    def delete(self):
        self._delete(self._server())

    def _delete(self, server):
        self.cloud.compute.delete_server(server["id"])
        self.wishes.deleted.add(server["id"])

    def delete_image(self):
        own = self.cloud.image.get("/images", params={"visibility": "private"})
        sdk.raise_from_response(own)
        image = self.rng.choice(own.json()["images"])
        self.wishes.lost_an_image.add(image["instance_uuid"])
        self.cloud.image.delete_image(image["id"])

    def delete_trust(self):
        trusts = list(self.cloud.identity.trusts(trustor_user_id=self.cloud.current_user_id))
        self.cloud.identity.delete_trust(self.rng.choice(trusts))

    def lock_as_admin(self):
        key, admin = self._server()["id"], self.test.admin
        self._post(f"/servers/{key}/action", {"lock": None}, admin)
        after = admin.compute.get_server(key)
        # A deletion that had begun before the lock is not stopped by it.
        if after.is_locked and after.task_state != "deleting":
            self.wishes.locked_by_admin.add(key)

    def unlock_as_admin(self):
        key = self.rng.choice(sorted(self.wishes.locked_by_admin))
        self.wishes.locked_by_admin.remove(key)
        self._post(f"/servers/{key}/action", {"unlock": None}, self.test.admin)

    def guarantee(self):
        self._guarantee(self.member, self.rng.choice((0, 2, 4)))

    def _guarantee(self, member, gpus):
        project_id = self.test.connections[member].current_project_id
        self.test.queue.set_share(project_id, schema.ShareChange(guaranteed={"h100": gpus}))

    def hold_or_prioritize(self):
        job = self.rng.choice([each for each in self.queue.jobs() if each.place or each.held])
        change = self.rng.choice(({"held": not job.held}, {"priority": "high"}))
        self.test.queue.change(job.id, schema.JobChange(**change))

    def lose_host(self):
        self._lose(self.rng.choice(self.test.options.hosts))

    def revive_host(self):
        self._revive(self.rng.choice(sorted(self.down)))

    def kill_compute(self):
        host = self.rng.choice(sorted(set(self.test.options.hosts) - self.killed))
        self.killed.add(host)
        self.test.sandbox.stop(sandbox_cloud.compute(host))
        self._lose(host)

    def _lose(self, host):
        self.down.add(host)
        self.test.force_down(host)

    def _revive(self, host):
        if host in self.killed:
            self.test.sandbox.restart(sandbox_cloud.compute(host))
            self.killed.remove(host)
        self.test.force_down(host, False)
        self.down.remove(host)

    def break_glance(self):
        self.glance_rule.write_text(self.rng.choice(GLANCE_FAULTS))

    def mend_glance(self):
        if not self.glance_rule.exists():
            raise IndexError
        self.glance_rule.unlink()

    def kill_queue(self):
        self.test.sandbox.restart(sandbox_cloud.QUEUE)
