"""An HGX H100 host with a simulated Fabric Manager, and a stand-in for libvirt's part."""

import contextlib
import io
import json
import pathlib
import shutil
import uuid
from unittest import mock

import fixtures
import testtools

from nvlink_sched import exceptions
from nvlink_sched.cli import main
from nvlink_sched.fabric import guests, hook, session, state, survey
from nvlink_sched.sandbox import fmpm_host
from nvlink_sched.topology import file

ROOT = pathlib.Path(__file__).parents[3]
TOPOLOGIES = ROOT / "etc" / "topologies"
HGX = TOPOLOGIES / "hgx-h100.yaml"
KIND = file.load(HGX).kinds[0]
ADDRESS = {gpu.module_id: gpu.address for gpu in KIND.gpus}
NIC = "0000:41:00.1"


def uuid_of(name):
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, name))


def hostdev(address):
    domain, bus, slot, function = address.replace(".", ":").split(":")
    return (
        "<hostdev mode='subsystem' type='pci' managed='no'><source>"
        f"<address domain='0x{domain}' bus='0x{bus}' slot='0x{slot}' function='0x{function}'/>"
        "</source></hostdev>"
    )


def domain(name, *devices):
    """A guest's XML. A device is a module id or a PCI address."""
    hostdevs = "".join(hostdev(ADDRESS.get(device, device)) for device in devices)
    return (
        f"<domain type='qemu'><name>{name}</name><uuid>{uuid_of(name)}</uuid>"
        "<memory unit='MiB'>32</memory><os><type arch='x86_64'>hvm</type></os>"
        f"<devices>{hostdevs}</devices></domain>"
    )


class HostTestCase(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.tmp = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.useFixture(fixtures.MockPatch("os.fsync"))
        self.reset()

    def reset(self):
        shutil.rmtree(self.tmp / "fabric", ignore_errors=True)
        host = fmpm_host.hook(self.tmp, KIND, "hgx-1")
        self.fm = host.simulator
        self.settings = host.settings
        self.runner = self.fm.run
        self.home = pathlib.Path(self.settings.state_dir)
        self.hook = self.home / "hook"
        self.state_file = self.home / state.FILE

    def set_fm(self, **fields):
        with self.fm.edit() as current:
            for name, value in fields.items():
                setattr(current, name, value)

    def call(self, operation, name, *devices):
        guest = guests.parse(domain(name, *devices), self.settings)
        getattr(hook, operation)(self.settings, guest, self.runner)

    def appear(self, name, *devices):
        """libvirt lists a guest as running, whatever the hook has seen of it."""
        text = f"<domstatus state='running' pid='1'>{domain(name, *devices)}</domstatus>"
        (self.home / "guests" / f"{name}.xml").write_text(text)

    def vanish(self, name):
        (self.home / "guests" / f"{name}.xml").unlink(missing_ok=True)

    def start(self, name, *devices):
        try:
            self.call("prepare", name, *devices)
            self.appear(name, *devices)
            self.call("started", name, *devices)
        except exceptions.Error:
            self.stop(name, *devices)
            raise

    def stop(self, name, *devices):
        self.vanish(name)
        # libvirt ignores a failing release.
        with contextlib.suppress(exceptions.Error):
            self.call("release", name, *devices)

    def refusal(self, name, *devices):
        return str(self.assertRaises(exceptions.Error, self.start, name, *devices))

    def sync(self):
        return session.patiently(self.settings, self.runner, survey.mend, rebuild=True)

    def let_starts_expire(self):
        return mock.patch.object(state, "START_SECONDS", 0)

    def active(self):
        """The module ids of each active partition."""
        current = self.fm.read()
        return sorted(current.partitions[number] for number in current.active)

    def owners(self):
        return {number: claim.name for number, claim in state.read(self.home).items()}

    def cli(self, *words):
        """Exit code, standard output and standard error of ``nvlink-sched fabric ...``."""
        out, err = io.StringIO(), io.StringIO()
        shell = main.Shell(stdout=out, stderr=err)
        with mock.patch.object(shell, "configure_logging"):
            code = shell.run(["fabric", *map(str, words), "--hook", str(self.hook)])
        return code, out.getvalue(), err.getvalue()

    def table(self, *words):
        with mock.patch("nvlink_sched.fabric.fmpm.run", self.runner):
            code, out, _ = self.cli(*words, "-f", "json")
        return code, json.loads(out)
