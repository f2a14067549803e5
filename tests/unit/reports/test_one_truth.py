"""``audit``, ``doctor``, the report, the metrics and the host views agree on troubled fleets.

Horizon's tabs call the functions that the report calls. tests/sandbox/test_dashboard.py opens them.
"""

import collections
import dataclasses
import html
import random
import re

from prometheus_client import parser

from nvlink_sched.fleet import snapshot
from nvlink_sched.fleet.queue_state import QueueBooking, QueueJob, QueueState
from nvlink_sched.model import cordons, holds, slices, traits, windows
from nvlink_sched.reports import audit
from tests import machines
from tests import slices as sliced_hosts
from tests.unit.fleet import base, fleets

KEY = holds.closed_key("job")
MEDIATED = sliced_hosts.sliced(machines.BOARD, [0, 1], slices.MDEV)


class Troubled:
    """Each method is a kind of trouble. It adds a host, and returns the findings to expect."""

    def __init__(self):
        self.cloud, self.jobs, self.bookings, self.unseen = fleets.Builder(), [], [], []

    def host(self, name, *more_traits, **fields):
        return self.cloud.host(name, traits={*fleets.NEW_LIBVIRT, *more_traits}, **fields)

    def change_devices(self, name, change):
        host = self.cloud.hosts[name]
        self.cloud.hosts[name] = dataclasses.replace(host, devices=tuple(map(change, host.devices)))

    def dead(self, name):
        self.host(name, up=False).server(f"{name}-s", name, [0, 2], user_id="u1")
        self.jobs.append(QueueJob(name, "train", "p1", (f"{name}-s",)))
        return ["host-down"]

    def dead_and_empty(self, name):
        self.host(name, up=False)
        return []

    def disabled(self, name):
        self.host(name, enabled=False, disabled_reason="fans").server(f"{name}-s", name, [0])
        return []

    def cordoned_in_use(self, name):
        note = cordons.Note("0000:10:00.0", False, 1, "ECC errors")
        self.host(name, note.trait, cordoned=[0]).server(f"{name}-s", name, [0, 2])
        return []

    def cordoned_and_sliced(self, name):
        self.host(name, kind=MEDIATED, cordoned=[0])
        return []

    def failed(self, name):
        self.host(name, cordons.Note("0000:10:00.0", True, 1, "No reset").trait, cordoned=[0])
        return ["gpu-failed"]

    def vanished(self, name):
        self.host(name).vanish(name, 3)
        return ["gpu-vanished"]

    def mediated_slices_vanished(self, name):
        self.host(name, kind=MEDIATED)
        lost = MEDIATED.gpus[0].address
        self.change_devices(name, lambda d: dataclasses.replace(d, capacity=int(d.address != lost)))
        return ["gpu-vanished"]

    def broken_group(self, name):
        self.host(name)
        wrong = {traits.set_trait(3, 0)}
        self.change_devices(name, lambda d: dataclasses.replace(d, traits=d.traits | wrong))
        return ["group-broken"]

    def allocations(self, name):
        self.host(name).server(f"{name}-split", name, [0, 1]).allocate(f"{name}-gone", name, [2])
        self.cloud.server(f"{name}-a", name, [3]).server(f"{name}-b", name, [3])
        self.cloud.server(f"{name}-c", name, [4], status="BUILD", updated_at="2025-01-01T00:00:00Z")
        self.cloud.servers.append(snapshot.Server(f"{name}-d", "d", "p1", fleets.flavor(1), name))
        return ["split", "leak", "shared", "shared", "stuck", "unallocated"]

    def split_job(self, name):
        for clique in "xy":
            self.host(name + clique, clique=clique)
            flavor = fleets.clique_flavor(1, "h100")
            self.cloud.server(name + clique, name + clique, [0], flavor, reservation_id=name)
        return ["split-job"]

    def held(self, name):
        hold = holds.Hold(holds.Kind.WAITING, KEY)
        self.host(name, *hold.traits(f"{name}/{n}" for n in range(4))).server(name, name, [0])
        self.jobs.append(QueueJob("job", "big", "p2", hold_keys=(KEY,)))
        return ["abandoned-hold"]

    def booked(self, name):
        hold = holds.Hold(holds.Kind.RESERVATION, holds.closed_key(name))
        self.host(name, *hold.traits([f"{name}/0"]))
        self.bookings.append(QueueBooking(name, "demo", "p1", 1, 2, (f"id-{name}",), True))
        return ["abandoned-hold", "booking-at-risk"]

    def failed_window(self, name):
        window = windows.Window(name, 1, 2, windows.Stage.FAILED, failure="It did not pass.")
        self.host(name, *window.traits, enabled=False, disabled_reason=windows.DISABLED_REASON)
        return ["window-failed"]

    def late_window(self, name):
        self.host(name, *windows.Window(name, 1, 2).traits)
        return ["window-late"]

    def failing_cleanup(self, name):
        self.host(name).server(name, name, [0], status="SHUTOFF")
        self.jobs.append(QueueJob(name, "old", "p1", (name,), problems={name: "failing"}))
        return ["cleanup-failing"]

    def silent_cell(self, name):
        self.host(name, up=False)
        self.unseen.append(f"The cell of {name} does not answer.")
        return ["unseen"]

    def snapshot(self):
        queue = QueueState("stalled", tuple(self.jobs), tuple(self.bookings))
        return self.cloud.snapshot(queue=queue, users={"u1": "alice"}, unseen=tuple(self.unseen))


TROUBLES = [
    function
    for name, function in vars(Troubled).items()
    if not name.startswith("_") and name not in ("host", "change_devices", "snapshot")
]


class OneTruth(base.ViewTestCase):
    def metric(self, name, label):
        found = collections.Counter()
        for family in parser.text_string_to_metric_families(self.view(None, "metrics")):
            for each in family.samples if family.name == f"nvlink_sched_{name}" else ():
                found[each.labels[label]] += each.value
        return +found

    def test_every_view_has_the_same_findings_and_states(self):
        seen = set()
        for seed in range(6):
            rng, fleet = random.Random(seed), Troubled()
            fleets.scatter(fleet.host("plain"), "plain", rng, 0.6)
            chosen = rng.choices(TROUBLES, k=10) if seed else TROUBLES
            expected = [kind for n, add in enumerate(chosen) for kind in add(fleet, f"h{n}")]
            self.check_findings(fleet.snapshot(), collections.Counter(expected))
            self.check_states(fleet.snapshot())
            seen.update(expected)
        self.assertEqual(set(audit.KINDS), seen)

    def check_findings(self, cloud, expected):
        rows = self.rows(cloud, "audit", exits=1)
        self.assertEqual(expected, collections.Counter(row["kind"] for row in rows))
        self.assertEqual(expected, self.metric("findings", "kind"))
        of_doctor = (
            row for row in self.rows(None, "doctor", exits=1) if row["check"] in audit.KINDS
        )
        # Doctor has a finding once, and tells two apart by where they are.
        self.assertEqual(
            {(row["kind"], row["problem"]) for row in rows},
            {(row["check"], row["problem"]) for row in of_doctor},
        )
        page = html.unescape(self.view(None, "report", "--html"))
        self.assertIn(f"<b>{len(rows)}</b> to look into", page)
        for row in rows:
            self.assertIn(row["problem"], page)

    def check_states(self, cloud):
        gpus, parts = self.metric("gpus", "state"), self.metric("slices", "state")
        page = self.view(None, "report", "--html")
        boxes = re.findall(r'<i class="(\w+)[^"]*" title=', page)
        self.assertEqual(gpus, collections.Counter(boxes))
        self.assertIn(f"<b>{gpus['free']:.0f}</b> free", page)
        out = sum(gpus[each] for each in ("cordoned", "reserved", "offline", "missing"))
        self.assertIn(f"<b>{out:.0f}</b> out of service", page)

        listed = self.rows(None, "host", "list")
        self.assertEqual(gpus["free"], sum(row["free"] for row in listed))
        self.assertEqual(parts["free"], sum(row["free_slices"] for row in listed))
        self.assertEqual(gpus["cordoned"], sum(row["map"].count("#") for row in listed))
        shown = [row for host in cloud.hosts for row in self.rows(None, "host", "show", host.name)]
        of_slices = collections.Counter(row["state"] for row in shown if row["slice"] is not None)
        self.assertEqual(parts, of_slices)
        by_model = self.rows(None, "capacity", "--by", "model")
        counted = {s: sum(row[s] for row in by_model) for s in {*gpus, *parts} - {"sliced"}}
        self.assertEqual(collections.Counter(row["state"] for row in shown), counted)

    def shown(self, trouble):
        fleet = Troubled()
        trouble(fleet, "h")
        return self.rows(fleet.snapshot(), "host", "show", "h")

    def test_the_right_state_of_each_case(self):
        for trouble, states in (
            (Troubled.dead, ["offline"] * 8),
            (Troubled.disabled, ["used", *["offline"] * 7]),
            (Troubled.cordoned_in_use, ["cordoned", "free", "used", *["free"] * 5]),
            (Troubled.cordoned_and_sliced, [*["cordoned"] * 3, *["free"] * 5]),
            (Troubled.mediated_slices_vanished, [*["missing"] * 3, *["free"] * 5]),
        ):
            self.assertEqual(states, [row["state"] for row in self.shown(trouble)])

    def test_views_name_projects_users_jobs_and_bookings(self):
        first = self.shown(Troubled.dead)[0]
        self.assertEqual(
            ("alpha", "alice", "train"), (first["project"], first["user"], first["job"])
        )
        self.assertIn("h-s (alpha, alice, job train)", self.view(None, "report", "--html"))
        self.assertIn('project_id="p1",queue_job="train"} 1.0', self.view(None, "metrics"))
        self.assertEqual("the waiting job big of beta", self.shown(Troubled.held)[1]["kept_for"])
        self.shown(Troubled.cordoned_in_use)
        self.assertRegex(self.view(None, "report", "--html"), 'title="GPU 0 [^"]*ECC errors">#<')

    def test_one_list_has_every_cordon_and_hold_with_its_reason(self):
        fleet = Troubled()
        for add in (fleet.cordoned_in_use, fleet.disabled, fleet.held, fleet.booked):
            add(add.__name__)
        fleet.failed_window("bios")
        self.assertEqual(
            [
                ("cordon", 1, "ECC errors"),
                ("disabled", 0, "fans"),
                ("waiting", 4, "the waiting job big of beta"),
                ("reservation", 1, "the reservation demo of alpha"),
                ("window", 0, "bios (failed)"),
            ],
            [
                (row["kind"], len(row["gpus"]), row["reason"])
                for row in self.rows(fleet.snapshot(), "hold", "list")
            ],
        )
