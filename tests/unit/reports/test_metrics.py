import json
import pathlib
import re
import shutil
import subprocess
import types

import prometheus_client
import yaml
from prometheus_client import parser

from nvlink_sched.model import cordons, windows
from nvlink_sched.queue import metrics as queue_metrics
from nvlink_sched.queue import schema
from tests.unit.fleet import base, fleets
from tests.unit.fleet.fleets import Builder

MONITORING = pathlib.Path(__file__).resolve().parents[3] / "etc" / "monitoring"
ODD_NAME = 'al"pha\n} 1\\'


def troubled():
    """A split server, a leak, a dead host, a late window, and 19 free GPUs without a group of 8.

    One GPU has failed, one has vanished, and the job of two servers is in two cliques.
    """
    failure = cordons.Note("0000:17:00.0", True, 1_700_000_000, "It fell off the bus.")
    cloud = Builder().host("a", clique="x").host("d", up=False).vanish("d", 1)
    cloud.host("b", traits={*fleets.NEW_LIBVIRT, *windows.Window("bios", 1, 2).traits})
    cloud.host("c", clique="y", cordoned=[7], traits={*fleets.NEW_LIBVIRT, failure.trait})
    cloud.server("split", "a", [0, 1], reservation_id="r-1").allocate("gone", "b", [0])
    cloud.server("s", "c", [0], fleets.clique_flavor(1, "h100"), "p2", reservation_id="r-1")
    cloud.server("lost", "d", [4], project="p2")
    return cloud.snapshot(projects={"p1": ODD_NAME})


def of_queue(decided_at):
    """The queue's metrics, as text. A queue that has never decided has every other trouble too."""
    waits = schema.Waits("p1", 8, 2, 16, 30, started=3, waited_s=90, preemptions=1)
    held = schema.Held("h100", "waiting", 7, 1)
    status = schema.Status("copy", schema.time_of(decided_at), [waits], [held], {"h100": 7})
    if decided_at == 0:
        status.failing_cleanups = [schema.FailingCleanup("j", "s", "stuck", schema.time_of(0))]
    is_troubled = decided_at == 0
    gpu = schema.GpuActivity(0, 0, 4, 70, celsius=90 if is_troubled else 60)
    activity = schema.Activity(
        servers=[schema.ServerActivity("s", "p1", [gpu], idle_s=86400 if is_troubled else 60)],
        hours=[schema.ServerHours("p1", "u", "s", "h100", {"idle": 24})],
        errors=[schema.GpuErrors("id", "a", "s", [], 2, schema.time_of(0))] * is_troubled,
    )
    names = {"p1": ODD_NAME}
    families = queue_metrics.families(status, names) + queue_metrics.activity_families(
        activity, names
    )
    found = types.SimpleNamespace(collect=lambda: families)
    return prometheus_client.generate_latest(found).decode()


class MetricsTest(base.ViewTestCase):
    def samples(self, snapshot, decided_at=0):
        text = self.view(snapshot, "metrics") + of_queue(decided_at)
        families = parser.text_string_to_metric_families(text)
        return [sample for family in families for sample in family.samples]

    def promtool(self, *words, text=None):
        if not shutil.which("promtool"):
            self.skipTest("promtool is not installed")
        done = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)
        self.assertEqual(0, done.returncode, done.stdout + done.stderr)

    def test_values(self):
        samples = self.samples(troubled())

        def by(name, label):
            own = (each for each in samples if each.name == f"nvlink_sched_{name}")
            return {each.labels.get(label): each.value for each in own}

        states = {"free": 19, "used": 4, "cordoned": 1, "reserved": 0, "offline": 7, "held": 0}
        self.assertEqual({**states, "missing": 1}, by("gpus", "state"))
        self.assertEqual([19, 7, 2, 0], list(by("launchable_servers", "flavor").values()))
        self.assertEqual([0, 5, 11, 19], list(by("flavor_stranded_gpus", "flavor").values()))
        self.assertEqual({None: 1}, by("split_servers", ""))
        faults = {"shared": 0, "leak": 1, "stuck": 0, "unallocated": 0}
        self.assertEqual(faults, by("allocation_faults", "kind"))
        self.assertEqual({ODD_NAME: 3, "": 2}, by("project_gpus", "project"))
        self.assertEqual({"d": 1}, by("dead_host_servers", "host"))
        self.assertEqual({"idle": 7, "fenced": 1}, by("queue_held_gpus", "state"))
        self.assertEqual({ODD_NAME: 90}, by("queue_wait_seconds_total", "project"))

    def test_promtool_accepts_the_text(self):
        self.promtool("check", "metrics", text=self.view(troubled(), "metrics") + of_queue(0))

    def test_every_alert_fires_on_trouble_and_none_without(self):
        rules = MONITORING / "alerts.yaml"
        self.promtool("check", "rules", rules)
        names = {rule["alert"] for rule in yaml.safe_load(rules.read_text())["groups"][0]["rules"]}

        def case(samples, firing, values="{}+0x400"):
            def series(sample):
                labels = ",".join(f"{k}={json.dumps(v)}" for k, v in sample.labels.items())
                return {
                    "series": f"{sample.name}{{{labels}}}",
                    "values": values.format(sample.value),
                }

            check = {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "390m",
                "exp_samples": [{"labels": f'{{alertname="{n}"}}', "value": 1} for n in firing],
            }
            inputs = list(map(series, samples))
            return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

        def aged(samples, seconds):
            return [s._replace(value=seconds) if "read_age" in s.name else s for s in samples]

        of_absence = {"NVLinkMetricsAbsent", "NVLinkFleetShrank"}
        free = [s for s in self.samples(troubled()) if s.labels.get("state") == "free"]
        cases = [
            case(aged(self.samples(troubled()), 900), names - of_absence),
            case(aged(self.samples(Builder().host("a").snapshot(), 400 * 60), 30), []),
            case([], ["NVLinkMetricsAbsent"]),
            case(free, ["NVLinkFleetShrank", "NVLinkMetricsAbsent"], "16+0x360 8+0x40"),
        ]
        (self.tmp / "t.yaml").write_text(yaml.dump({"rule_files": [str(rules)], "tests": cases}))
        self.promtool("test", "rules", self.tmp / "t.yaml")

    def test_the_dashboard_asks_for_what_is_exported(self):
        panels = json.loads((MONITORING / "grafana-dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        asked = set(re.findall(r"nvlink_sched_\w+", " ".join(queries)))
        exported = {sample.name for sample in self.samples(troubled())}
        only_for_alerts = {"nvlink_sched_read_failures_total", "nvlink_sched_queue_up"}
        self.assertEqual(exported - only_for_alerts, asked)
        rules = [{"record": f"panel{n}", "expr": query} for n, query in enumerate(queries)]
        (self.tmp / "r.yaml").write_text(yaml.dump({"groups": [{"name": "g", "rules": rules}]}))
        self.promtool("check", "rules", self.tmp / "r.yaml")
