"""The in-guest script runs in a real shell, and its console is judged against a promise."""

import dataclasses
import random
import re
import shutil
import subprocess

import ddt
import testtools

from nvlink_sched.fleet import snapshot
from nvlink_sched.model import specs
from nvlink_sched.model.topology import NicSpec
from nvlink_sched.operations.verify import inside, results
from tests import guest_shell, machines, samples
from tests.unit.operations.publish import clouds
from tests.unit.topology import output

H100S = output.HGX
RAILS = dataclasses.replace(
    machines.HGX,
    gpus=tuple(
        dataclasses.replace(gpu, rail=gpu.index, memory_mib=81559) for gpu in machines.HGX.gpus
    ),
    nics=tuple(
        NicSpec(f"0000:{0x90 + n:02x}:00.0", "cx7", "15b3", "1021", n, numa_node=n // 4)
        for n in range(8)
    ),
)
WHOLE = {specs.LAYOUT: "mirror", "hw:numa_nodes": "2"}


def promise(kind, gpus=None, clique=None, extra=None):
    """Of all a host's devices, or of some of its GPUs."""
    host = clouds.host("h1", kind, clique)
    devices = host.devices if gpus is None else [host.gpus[index] for index in gpus]
    return results.Expected(snapshot.Flavor("f", "f", 1, 1, extra_specs=extra or {}), host, devices)


def nvidia(machine):
    return {"-q": machine.query(), "topo -m": machine.topo()}


def on_the_bus(machine, **more):
    return [guest_shell.gpu(machine.address(n), machine.ids, **more) for n in machine.indices]


def mirrored():
    gpus = [guest_shell.gpu(H100S.address(n), node=n // 4, switch=n) for n in range(8)]
    return gpus + [guest_shell.nic(f"0000:0{n + 1}:00.0", node=n // 4, switch=n) for n in range(8)]


def with_one(functions, index, **changes):
    return [each._replace(**changes) if n == index else each for n, each in enumerate(functions)]


class TestCase(testtools.TestCase):
    def assertPasses(self, promised, console, *checks):
        result = results.judge(promised, console)
        self.assertEqual(("passed", ""), (result.result, result.problem))
        self.assertEqual(checks, result.passed)

    def assertFails(self, promised, console, checks, words):
        result = results.judge(promised, console)
        self.assertEqual(("failed", tuple(checks.split())), (result.result, result.failed), result)
        self.assertIn(words, result.problem)


@ddt.ddt
class WholeHgx(TestCase):
    promised = promise(RAILS, extra=WHOLE)
    checks = ("devices", "bars", "driver", "links", "fabric", "nics", "numa")

    @ddt.data("sh", "bash", "busybox sh")
    def test_a_good_guest(self, shell):
        if not shutil.which(shell.split()[0]):
            self.skipTest(f"{shell} is not installed")
        console = guest_shell.console(mirrored(), nvidia(H100S), 2, shell=shell.split())
        self.assertPasses(self.promised, console, *self.checks)
        # Nova returns the last 100 KiB of a console log.
        self.assertLess(len(console), 40 << 10)

    @ddt.data(
        (with_one(mirrored(), 3, mapped=False), "bars", f"memory of {H100S.address(3)}"),
        (with_one(mirrored(), 3, driver=None), "driver", f"not taken {H100S.address(3)}"),
        (with_one(mirrored(), 3, ids="10de:20b2"), "devices", "of the model a100"),
        (with_one(mirrored(), 3, node=1), "numa", "not on the NUMA nodes"),
        (with_one(mirrored(), 9, switch=0), "nics", "not under their GPUs' PCIe switches"),
        (mirrored()[:-1], "nics", "7 RDMA NICs, not 8"),
    )
    @ddt.unpack
    def test_a_fault_on_the_bus(self, functions, checks, words):
        console = guest_shell.console(functions, nvidia(H100S), 2)
        self.assertFails(self.promised, console, checks, words)

    @ddt.data(
        ({"width": 12}, "links", "all 18 NVLinks"),
        ({"links": output.everyone(7)}, "links", "have no link: 0-7, 1-7"),
        ({"mig": (2,)}, "driver", "MIG mode"),
        ({"count": 7, "links": output.everyone(7)}, "driver", "shows 7 GPUs, not 8"),
    )
    @ddt.unpack
    def test_a_fault_in_the_tools_output(self, changes, checks, words):
        outputs = nvidia(dataclasses.replace(H100S, **changes))
        self.assertFails(self.promised, guest_shell.console(mirrored(), outputs, 2), checks, words)

    def test_a_fabric_that_never_comes_up(self):
        outputs = {**nvidia(H100S), "-q": H100S.query().replace("Completed", "In Progress")}
        console = guest_shell.console(mirrored(), outputs, 2)
        self.assertFails(self.promised, console, "fabric", "8 of the guest's GPUs have not joined")

    def test_a_tool_that_fails_or_is_missing(self):
        said = {"-q": "NVIDIA-SMI has failed \x1b[31m$(reboot)\n"}
        console = guest_shell.console(mirrored(), said, 2, status=9)
        self.assertFails(self.promised, console, "driver", "failed: NVIDIA-SMI has failed [31m$(")
        console = guest_shell.console(mirrored(), {}, 2, tool=None)
        self.assertFails(self.promised, console, "driver", "Use an image with the GPU driver")

    def test_a_noisy_console(self):
        """Other writers cut into lines, and the log has lost its beginning."""
        console = guest_shell.console(mirrored(), nvidia(H100S), 2)
        for seed in range(20):
            rng, noisy = random.Random(seed), console[200:].replace("\n", "\r\n")
            for noise in ["[   12.345678] NVRM: loading\r\n"] * 10 + ["[  OK  ] Started x\r\n"] * 2:
                at = rng.randrange(len(noisy))
                noisy = noisy[:at] + noise + noisy[at:]
            self.assertPasses(self.promised, noisy, *self.checks)

    def test_no_whole_report(self):
        console = guest_shell.console(mirrored(), nvidia(H100S), 2)
        self.assertFails(self.promised, "", "report", "console is empty")
        self.assertFails(self.promised, "login:", "report", "needs cloud-init")
        self.assertFails(self.promised, console[:2000], "report", "lines arrived")
        self.assertFails(self.promised, console.replace("NV18", "NV17"), "report", "lines arrived")


@ddt.ddt
class RealOutput(TestCase):
    def replay(self, sample, machine):
        outputs = {**nvidia(machine), "topo -m": samples.path(sample).read_text()}
        return guest_shell.console(on_the_bus(machine), outputs)

    def test_matrices(self):
        linked = ("devices", "bars", "driver", "links", "fabric")
        hgx = self.replay("topo/hgx-h200-8gpu.txt", H100S)
        self.assertPasses(promise(machines.HGX), hgx, *linked)

        v100s = output.Machine(8, name="Tesla V100-SXM2-32GB", ids="10de:1db5")
        cube = self.replay("topo/v100-sxm2-cube-mesh.txt", v100s)
        self.assertPasses(promise(machines.DGX1), cube, *linked)

        a100s = output.Machine(4, name="NVIDIA A100-SXM4-40GB", ids="10de:20b0")
        board = promise(machines.BOARD)
        self.assertPasses(board, self.replay("topo/sxm-a100-4gpu.txt", a100s), *linked)
        pairs = self.replay("topo/pcie-a100-4gpu-pairs.txt", a100s)
        self.assertFails(board, pairs, "links", "have no link")
        unlinked = self.replay("topo/pcie-rtx4090-no-nvlink.txt", H100S)
        self.assertFails(promise(machines.HGX), unlinked, "links", "have no link")

    def test_a_tray_and_its_clique(self):
        query = samples.path("hosts/rubin-tray-615-query.txt").read_text()
        outputs = {"-q": query, "topo -m": samples.path("hosts/rubin-tray-topo.txt").read_text()}
        addresses = re.findall(r"(?m)^GPU 0000(\S+)", query)
        console = guest_shell.console(
            [guest_shell.gpu(each.lower(), "10de:3041") for each in addresses], outputs
        )
        tray = machines.machine("rubin", 4, "3041", meshes=[range(4)])
        cluster = "00000001-0000-0000-0000-000000000001"
        checks = ("devices", "bars", "driver", "links", "fabric")
        self.assertPasses(promise(tray, clique=f"{cluster}-65534"), console, *checks)
        self.assertFails(
            promise(tray, clique=f"{cluster}-7"), console, "fabric", "not in the host's"
        )

    def test_one_card(self):
        query = samples.path("smi-q/a10.txt").read_text()
        (address,) = re.findall(r"(?m)^GPU 0000(\S+)", query)
        console = guest_shell.console(
            [guest_shell.gpu(address.lower(), "10de:2236")], {"-q": query}
        )
        card = machines.machine("a10", 1, "2236")
        self.assertPasses(promise(card), console, "devices", "bars", "driver", "fabric")
        larger = clouds.with_facts(card, memory_mib=48 << 10)
        self.assertFails(promise(larger), console, "devices", "less than was promised")

    @ddt.data(("mi300a-4gpu", 4, ()), ("8gpu-two-hives", 8, ("links",)))
    @ddt.unpack
    def test_amd(self, sample, count, failed):
        outputs = {"--showtopotype": samples.path(f"amd/{sample}-showtopo.txt").read_text()}
        bus = on_the_bus(output.Machine(count, ids="1002:74a0"), driver="amdgpu")
        console = guest_shell.console(bus, outputs, tool="rocm-smi")
        mesh = machines.machine("mi300a", count, "74a0", meshes=[range(count)])
        self.assertEqual(failed, results.judge(promise(mesh), console).failed)


class Script(testtools.TestCase):
    def test_shellcheck(self):
        if not shutil.which("shellcheck"):
            self.skipTest("shellcheck is not installed")
        done = subprocess.run(["shellcheck", "-"], input=inside.script(), capture_output=True)
        self.assertEqual(b"", done.stdout + done.stderr)
