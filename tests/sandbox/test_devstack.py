"""The DevStack plugin. DEVSTACK_DIR names a checkout of DevStack, whose functions then run it."""

import configparser
import json
import os
import pathlib
import shutil
import subprocess
import sys

import fixtures
import testtools
from oslo_config import cfg

from nvlink_sched.fabric import script
from nvlink_sched.queue import conf as queue_conf
from nvlink_sched.queue.logins import Logins
from nvlink_sched.queue.store.database import Database
from nvlink_sched.sandbox import configs

ROOT = pathlib.Path(__file__).resolve().parents[2]
BIN = pathlib.Path(sys.executable).parent

# DevStack's own functions, but for those that would change this machine.
DRIVER = """
TOP_DIR=$DEVSTACK_DIR
source "$TOP_DIR/functions-common"
source "$TOP_DIR/inc/ini-config"
source "$TOP_DIR/inc/meta-config"
source <(sed -n '/^function conductor_conf /,/^}/p' "$TOP_DIR/lib/nova")
source <(sed -n '/^function configure_keystone_\\?auth.* /,/^}/p' "$TOP_DIR/lib/keystone")
function database_connection_url { echo "sqlite:///$DEST/$1.sqlite"; }
for name in setup_develop restart_service create_service_user get_or_create_service \\
    get_or_create_endpoint recreate_database run_process stop_process; do
    eval "function $name { echo \\"$name \\$*\\" >> calls; }"
done
function sudo { "$@"; }
function echo_summary { :; }
set -o errexit
source <(get_meta_section "$DEST/nvlink-sched/devstack/local.conf.sample" local localrc)
source localrc
GITDIR[nvlink-sched]=$DEST/nvlink-sched
load_plugin_settings
for phase; do run_plugins $phase; done
"""

# The real program, but the commands that need a cloud or /etc are only recorded.
PROGRAM = """#!/bin/sh
case "$*" in
    *"flavor publish"* | "fabric uninstall") echo "$*" >> calls ;;
    *) exec "$REAL_BIN/nvlink-sched" "$@" ;;
esac
"""

NIC = {"address": {"domain": ".*", "bus": "41", "slot": "0\\d", "function": ".*"}, "tag": "a & b"}
NOVA_CONF = f"""\
[DEFAULT]
debug = True

[filter_scheduler]
enabled_filters = ComputeFilter,SameHostFilter

[pci]
device_spec = {json.dumps(NIC)}
"""
STACK = ("stack pre-install", "stack install", "stack post-config", "stack extra")


class TestShellcheck(testtools.TestCase):
    def test_plugin_is_clean(self):
        if not shutil.which("shellcheck"):
            self.skipTest("shellcheck is not installed")
        files = ["devstack/plugin.sh", "devstack/settings", *ROOT.glob("devstack/lib/*")]
        done = subprocess.run(["shellcheck", "-x", *files], cwd=ROOT, capture_output=True)
        self.assertEqual(0, done.returncode, done.stdout.decode())


class TestPhases(testtools.TestCase):
    def setUp(self):
        super().setUp()
        if not os.environ.get("DEVSTACK_DIR"):
            self.skipTest("DEVSTACK_DIR does not name a checkout of DevStack")
        self.tmp = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        (self.tmp / "nvlink-sched").symlink_to(ROOT)
        (self.tmp / "bin").mkdir()
        (self.tmp / "bin" / "nvlink-sched").write_text(PROGRAM)
        (self.tmp / "bin" / "nvlink-sched").chmod(0o755)
        (self.tmp / "nova.conf").write_text(NOVA_CONF)
        (self.tmp / "nova_cell1.conf").write_text("[DEFAULT]\n")
        (self.tmp / "calls").touch()
        shutil.copy(configs.packaged("nova/api-paste.ini"), self.tmp)

    def stack(self, *phases, exits=0, services="n-api,n-sch,n-cond,n-cpu", **settings):
        localrc = {
            "ENABLED_SERVICES": services,
            "NOVA_BIN_DIR": self.tmp / "bin",
            "NOVA_CONF_DIR": self.tmp,
            "NOVA_CONF": self.tmp / "nova.conf",
            "NOVA_CPU_CONF": self.tmp / "nova-cpu.conf",
            "NOVA_API_PASTE_INI": self.tmp / "api-paste.ini",
            "NOVA_NUM_CELLS": 1,
            "HORIZON_DIR": self.tmp / "horizon",
            "NVLINK_SCHED_TOPOLOGY": ROOT / "etc" / "topologies" / "hgx-h100.yaml",
            "NVLINK_SCHED_HOST": "hgx-1",
            "NVLINK_QUEUE_CONF": self.tmp / "queue" / "queue.conf",
            "STACK_USER": os.getuid(),
            "REGION_NAME": "RegionOne",
            "SERVICE_HOST": "127.0.0.1",
            "SERVICE_LISTEN_ADDRESS": "127.0.0.1",
            "SERVICE_PROJECT_NAME": "service",
            "SERVICE_DOMAIN_NAME": "Default",
            "KEYSTONE_SERVICE_URI": "http://127.0.0.1/identity",
            **{f"NVLINK_SCHED_{name.upper()}": value for name, value in settings.items()},
        }
        (self.tmp / "localrc").write_text("".join(f"{k}='{v}'\n" for k, v in localrc.items()))
        done = subprocess.run(
            ["bash", "-c", DRIVER, "stack.sh", *phases],
            cwd=self.tmp,
            env={
                "PATH": os.defpath,
                "DEVSTACK_DIR": os.path.abspath(os.environ["DEVSTACK_DIR"]),
                "DEST": str(self.tmp),
                "REAL_BIN": str(BIN),
            },
            capture_output=True,
            text=True,
        )
        self.assertEqual(exits, done.returncode, done.stdout + done.stderr[-3000:])
        return done.stderr

    def values(self, section, option, file="nova.conf"):
        sections = {}
        cfg.ConfigParser(str(self.tmp / file), sections).parse()
        return sections.get(section, {}).get(option, [])

    def calls(self):
        return (self.tmp / "calls").read_text().splitlines()

    def test_all_in_one(self):
        hook = self.tmp / "hook"
        fabric = {"fabric": "True", "fabric_options": f"--no-check --hook {hook}"}
        self.stack(*STACK, "stack test-config", **fabric)

        (filters,) = self.values("filter_scheduler", "enabled_filters")
        self.assertTrue(filters.startswith("NVLinkFilter,ComputeFilter,SameHostFilter,"), filters)
        self.assertIn("PciPassthroughFilter", filters)
        self.assertEqual(
            ["nova.scheduler.filters.all_filters", "nvlink_sched.scheduler.all_filters"],
            self.values("filter_scheduler", "available_filters"),
        )
        *gpus, nic = map(json.loads, self.values("pci", "device_spec"))
        self.assertEqual((8, "0000:18:00.0", NIC), (len(gpus), gpus[0]["address"], nic))
        for file in ("nova.conf", "nova_cell1.conf"):
            (alias,) = self.values("pci", "alias", file)
            self.assertEqual("h100", json.loads(alias)["name"])
            self.assertEqual(["true"], self.values("filter_scheduler", "pci_in_placement", file))
        self.assertEqual(["True"], self.values("DEFAULT", "debug"))
        self.assertEqual(["true"], self.values("nvlink", "compute_plugin"))
        self.assertEqual(8, len(script.read(hook).modules))

        before = self.values("pci", "device_spec")
        self.stack("stack post-config")
        self.assertEqual(before, self.values("pci", "device_spec"))
        self.assertEqual([filters], self.values("filter_scheduler", "enabled_filters"))
        paste = configparser.ConfigParser(interpolation=None)
        paste.read(self.tmp / "api-paste.ini")
        pipeline = paste["composite:openstack_compute_api_v21"]["keystone"]
        self.assertIn("keystonecontext nvlink osapi", pipeline)
        self.assertIn("middleware:filter_factory", paste["filter:nvlink"]["paste.filter_factory"])

        self.stack("unstack", "clean", **fabric)
        expected = [
            f"setup_develop {self.tmp}/nvlink-sched",
            "restart_service libvirtd",
            "--os-cloud devstack-admin flavor publish --apply",
            *["fabric uninstall"] * 2,
        ]
        self.assertEqual(expected, self.calls())

    def test_the_dashboard(self):
        enabled = self.tmp / "horizon" / "openstack_dashboard" / "local" / "enabled"
        enabled.mkdir(parents=True)
        (enabled / "__init__.py").touch()
        self.stack(*STACK, services="horizon", dashboard=False)
        self.assertEqual(["__init__.py"], os.listdir(enabled))
        self.stack(*STACK, services="horizon")
        self.assertEqual([f"setup_develop {self.tmp}/nvlink-sched dashboard"], self.calls())
        ours = ROOT / "nvlink_sched" / "dashboard" / "enabled"
        linked = {path.resolve() for path in enabled.iterdir() if path.is_symlink()}
        self.assertEqual(set(ours.glob("*.py")) - {ours / "__init__.py"}, linked)
        self.stack("clean", services="horizon")
        self.assertEqual(["__init__.py"], os.listdir(enabled))

    def test_the_queue(self):
        (self.tmp / "bin" / "nvlink-queue").symlink_to(BIN / "nvlink-queue")
        self.stack(*STACK, "unstack", services="n-api,nvlink-queue")
        conf = self.tmp / "queue" / "queue.conf"
        settings = queue_conf.load(["--config-file", str(conf)])
        Database(settings).check_version()
        self.assertEqual("nvlink-queue", Logins(settings).own.session.auth._username)
        url = "http://127.0.0.1:9780"
        self.assertIn(f"get_or_create_endpoint nvlink-queue RegionOne {url}  {url}", self.calls())
        self.assertEqual(
            [
                f"run_process nvlink-queue {self.tmp}/bin/nvlink-queue --config-file {conf}",
                "stop_process nvlink-queue",
            ],
            self.calls()[-2:],
        )

    def test_subnode(self):
        self.stack(*STACK, "stack test-config", services="n-cpu", pin_moves="False")
        self.assertEqual(9, len(self.values("pci", "device_spec")))
        self.assertEqual(["true"], self.values("filter_scheduler", "pci_in_placement"))
        self.assertEqual([], self.values("filter_scheduler", "available_filters"))
        self.assertEqual(["false"], self.values("nvlink", "compute_plugin"))
        self.assertEqual(1, len(self.calls()))

    def test_controller_without_gpus(self):
        self.stack(*STACK, host="")
        self.assertEqual(1, len(self.values("pci", "device_spec")))
        self.assertEqual(2, len(self.values("filter_scheduler", "available_filters")))

    def test_mistakes_stop_the_run(self):
        self.assertIn("Set NVLINK_SCHED_TOPOLOGY", self.stack(*STACK, exits=1, topology=""))
        self.assertEqual([], self.calls())
        self.assertIn("no-such", self.stack(*STACK, exits=2, services="n-cpu", host="no-such"))
        self.assertEqual(NOVA_CONF, (self.tmp / "nova.conf").read_text())
