"""Seeded random operations on mixed hosts, checked by a brute-force oracle.

NVLINK_MODEL_SEEDS (such as ``1-40``) and NVLINK_MODEL_STEPS lengthen the run.
"""

import collections
import dataclasses
import logging
import os
import random

from tests import machines
from tests.functional import base, faults, oracle

LOG = logging.getLogger(__name__)

FIRST, _, LAST = os.environ.get("NVLINK_MODEL_SEEDS", "1-2").partition("-")
STEPS = int(os.environ.get("NVLINK_MODEL_STEPS", "25"))

KINDS = (machines.HGX, machines.BOARD, machines.BRIDGED, machines.DGX1)
WEIGHTS = {
    "create": 22,
    "create_many": 5,
    "create_racing": 5,
    "create_on_host": 8,
    "create_faulty": 6,
    "remove": 18,
    "migrate": 9,
    "change_flavor": 9,
    "shelve_or_unshelve": 10,
    "reboot_or_rebuild": 4,
    "fail_host": 1,
    "restart": 1,
    "move_racing": 2,
}


@dataclasses.dataclass
class Known:
    server: dict
    model: str
    count: int
    moved: bool = False


class Walk(base.TestCase):
    def walk(self, seed):
        self.random = random.Random(seed)
        self.oracle = oracle.Oracle()
        self.known = {}
        self.done = collections.Counter()
        self.models = []
        for kind in self.random.sample(KINDS, 2):
            self.models.append(kind.name)
            for pinned in (True, self.random.random() < 0.5):
                self.oracle.add_host(self.add_host(kind, pinned=pinned), kind, pinned)
        for step in range(STEPS):
            (name,) = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
            LOG.info("seed %d step %d: %s on %s", seed, step, name, self.oracle.held)
            getattr(self, name)()
            self.check_placement()
        self.assertNothingLeaked([known.server for known in self.running()])
        self.assertGreater(self.done["create"], 0)
        if path := os.environ.get("NVLINK_MODEL_REPORT"):
            with open(path, "a") as report:
                print(seed, sum(self.done.values()), dict(self.done), file=report)

    def check_placement(self):
        """Nothing leaked: Placement counts just the GPUs that guests have."""
        usages = self.placement.get(f"/usages?project_id={self.api.project_id}", version="1.9")
        counted = sum(n for name, n in usages.body["usages"].items() if name.startswith("CUSTOM_"))
        self.assertEqual(sum(len(gpus) for _, gpus in self.oracle.held.values()), counted)

    def running(self):
        return [known for known in self.known.values() if known.server["status"] == "ACTIVE"]

    def pick_size(self):
        return self.random.choice(self.models), self.random.choice((1, 1, 2, 2, 2, 3, 4, 4, 8))

    def landed(self, server, model, count, status="ACTIVE"):
        self.assertOnOneGroup(server, status)
        self.oracle.hold(server["id"], self.host(server), self.gpus(server))
        known = self.known.setdefault(server["id"], Known(server, model, count))
        known.server, known.model, known.count = server, model, count

    def created(self, servers, model, count, fits):
        for server in servers:
            self.done["create"] += 1
            if server["status"] == "ACTIVE" if fits is None else fits:
                self.landed(server, model, count)
            else:
                self.assertRefused(server)

    def create(self):
        model, count = self.pick_size()
        fits = bool(self.oracle.hosts_for(model, count))
        self.created([self.boot(f"{model}:{count}")], model, count, fits)

    def create_many(self):
        (model, count), servers = self.pick_size(), self.random.randint(2, 3)
        fits = self.oracle.most(model, count) >= servers
        self.created(self.boot_many(servers, f"{model}:{count}"), model, count, fits)

    def create_on_host(self):
        (model, count), host = self.pick_size(), self.random.choice(sorted(self.kinds))
        how = self.random.choice([{"host": host}, {"availability_zone": f"nova:{host}"}])
        fits = host in self.oracle.hosts_for(model, count)
        self.created([self.boot(f"{model}:{count}", **how)], model, count, fits)

    def create_racing(self):
        sizes = [self.pick_size() for _ in range(3)]
        raced = self.race(*({"gpus": f"{model}:{count}"} for model, count in sizes))
        for servers, size in zip(raced, sizes):
            self.created(servers, *size, fits=None)
        # GPUs were only taken, so a group that is free now was free all along.
        for (server,), size in zip(raced, sizes):
            self.assertTrue(server["status"] == "ACTIVE" or not self.oracle.hosts_for(*size))

    def create_faulty(self):
        model, count = self.pick_size()
        stage, kind = (self.random.choice(sorted(of)) for of in (faults.STAGES, faults.KINDS))
        with faults.Fault(stage, kind):
            server = self.boot(f"{model}:{count}")
        self.created([server], model, count, fits=None)

    def remove(self):
        if self.known:
            known = self.known.pop(self.random.choice(list(self.known)))
            self.done["delete"] += 1
            self.delete(known.server)
            if known.moved:
                self.catch_up(self.host(known.server))
            self.oracle.release(known.server["id"])

    def finish_move(self, known, server, model, count, must):
        """Check a migration or resize, then confirm or revert it."""
        old = known.model, known.count
        if server["status"] != "VERIFY_RESIZE":
            self.assertFalse(must, "refused, though a host was sure to serve it")
            self.landed(server, *old)
            return
        self.oracle.held["leaving"] = self.oracle.held[server["id"]]
        self.landed(server, model, count, "VERIFY_RESIZE")
        self.oracle.release("leaving")
        known.moved = True
        if self.random.random() < 0.4:
            self.done["revert"] += 1
            self.landed(self.act(server, "revertResize"), *old)
        else:
            self.done["confirm"] += 1
            self.landed(self.act(server, "confirmResize"), model, count)

    def some_running(self):
        running = self.running()
        return self.random.sample(running, min(1, len(running)))

    def sure_elsewhere(self, known):
        return self.oracle.hosts_for(known.model, known.count, move=True) - {
            self.host(known.server)
        }

    def migrate(self):
        for known in self.some_running():
            self.done["migrate"] += 1
            must = self.sure_elsewhere(known)
            self.finish_move(
                known, self.act(known.server, "migrate"), known.model, known.count, must
            )

    def move_racing(self):
        for known in self.some_running():
            self.done["migrate"] += 1
            (rival,) = self.submit(f"{known.model}:1")
            moved = self.act(known.server, "migrate")
            self.created([self.settle(rival)], known.model, 1, fits=None)
            self.finish_move(known, moved, known.model, known.count, must=False)

    def change_flavor(self):
        for known in self.some_running():
            model, count = self.pick_size()
            count *= self.random.random() < 0.9
            if (model, count) != (known.model, known.count) and (count or known.count):
                self.done["resize"] += 1
                must = self.oracle.hosts_for(model, count, move=True)
                server = self.resize(known.server, count and f"{model}:{count}")
                self.finish_move(known, server, model, count, must)

    def shelve_or_unshelve(self):
        shelved = [known for known in self.known.values() if known not in self.running()]
        if not shelved or self.random.random() < 0.3:
            for known in self.some_running():
                self.done["shelve"] += 1
                known.server = self.shelve(known.server)
                self.oracle.release(known.server["id"])
            return
        known = self.random.choice(shelved)
        self.done["unshelve"] += 1
        hosts = self.oracle.hosts_for(known.model, known.count)
        # After a reverted resize, plain nova-compute can only give a server its old GPUs again.
        must = hosts & self.pinned if known.moved else hosts
        server = self.act(known.server, "unshelve")
        if must or server["status"] != "SHELVED_OFFLOADED":
            self.landed(server, known.model, known.count)

    def reboot_or_rebuild(self):
        for known in self.some_running():
            action = self.random.choice(["reboot", "rebuild"])
            self.done[action] += 1
            body = {"type": "HARD"} if action == "reboot" else {"imageRef": base.IMAGE}
            server = self.act(known.server, action, body)
            self.assertEqual(self.oracle.held[server["id"]][1], self.gpus(server))
            self.landed(server, known.model, known.count)

    def fail_host(self):
        for known in self.some_running():
            self.done["evacuate"] += 1
            must = self.sure_elsewhere(known)
            server = self.evacuate(known.server)
            if must or server["status"] == "ACTIVE":
                known.moved = True
                self.landed(server, known.model, known.count)
            else:
                self.delete(self.known.pop(server["id"]).server)
                self.oracle.release(server["id"])

    def restart(self):
        self.done["restart"] += 1
        if self.random.random() < 0.5:
            self.restart_scheduler()
        else:
            self.restart_host(self.random.choice(sorted(self.kinds)))


for _seed in range(int(FIRST), int(LAST or FIRST) + 1):
    setattr(Walk, f"test_seed_{_seed}", lambda self, seed=_seed: self.walk(seed))
