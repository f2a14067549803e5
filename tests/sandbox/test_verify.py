"""`verify` and `server show` on real services. The guests' consoles are replayed."""

import dataclasses
import functools
import json
import pathlib
import signal
import subprocess
import threading

import fixtures

from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import options
from tests import guest_shell, machines
from tests.sandbox import base
from tests.unit.operations.publish.clouds import on_nodes
from tests.unit.topology import output

HOST = "board-1"
BOARD = dataclasses.replace(
    on_nodes(machines.machine("a100", 4, "20b5", meshes=[(0, 3), (1, 2)]), 0, 1, 1, 0),
    hosts=(HOST,),
)


@functools.lru_cache(maxsize=None)
def console(count, linked=True):
    machine = output.Machine(count, output.everyone(count) if linked else ())
    on_the_bus = [guest_shell.gpu(machine.address(n), machine.ids) for n in machine.indices]
    return guest_shell.console(on_the_bus, {"-q": machine.query(), "topo -m": machine.topo()})


class ReplayedGuests:
    def play_guests(self, unlinked=None):
        """Each guest reports its GPUs. The one with the GPU ``unlinked`` has lost its bridge.

        Returns a function that stops this.
        """
        over = threading.Event()

        def play():
            while not over.wait(0.2):
                for guest in self.sandbox.guests():
                    has_fault = (
                        unlinked is not None and BOARD.gpus[unlinked].address in guest.addresses
                    )
                    text = console(len(guest.addresses), not has_fault)
                    self.sandbox.set_console(HOST, text, guest.id)

        thread = threading.Thread(target=play)
        thread.start()
        self.addCleanup(thread.join)
        self.addCleanup(over.set)
        return over.set


class TestVerify(ReplayedGuests, base.SandboxTestCase):
    options = options.Options(Topology((BOARD,)))

    def setUp(self):
        super().setUp()
        self.nvlink("flavor", "publish", "--apply")
        self.addCleanup(self.delete)

    def verify(self, *args, exits):
        return self.nvlink_json("verify", "--image", "sandbox", *args, exits=exits)

    def assertNothingLeft(self, *but):
        servers = self.admin.compute.servers(all_projects=True)
        self.assertEqual([each.id for each in but], [each.id for each in servers])
        self.assertEqual(len(but), len(self.sandbox.guests()))

    def test_each_flavor(self):
        self.play_guests()
        folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        rows = self.verify("--save-consoles", folder, exits=0)
        self.assertEqual(
            [("passed", "gpu.a100.x1", HOST), ("passed", "gpu.a100.x2", HOST)],
            [(row["result"], row["flavor"], row["host"]) for row in rows],
        )
        self.assertIn("links", rows[1]["passed"])
        self.assertEqual({console(1), console(2)}, {path.read_text() for path in folder.iterdir()})
        self.assertNothingLeft()

    def test_each_group_of_a_host(self):
        self.play_guests(unlinked=1)
        index = {gpu.address: gpu.index for gpu in BOARD.gpus}
        rows = self.verify("--host", HOST, exits=1)
        self.assertEqual(
            [([0, 3], "passed"), ([1, 2], "failed"), *(([n], "passed") for n in range(4))],
            [([index[each] for each in row["gpus"]], row["result"]) for row in rows],
            rows,
        )
        self.assertIn("have no link: 0-1", rows[1]["problem"])
        self.assertNothingLeft()

    def test_a_silent_guest_and_a_full_cloud(self):
        pair = self.boot("gpu.a100.x2", cloud=base.ALICE)
        single = self.boot("gpu.a100.x1", cloud=base.ALICE)
        self.sandbox.set_console(HOST, "")
        silent, full = self.verify("--timeout", "8s", exits=1)
        self.assertEqual(("failed", ["report"]), (silent["result"], silent["failed"]))
        self.assertEqual("untested", full["result"])
        self.assertIn("The largest free group has 1", full["problem"])
        self.assertNothingLeft(single, pair)

    def test_ctrl_c_deletes_the_servers(self):
        settings = {"OS_CLIENT_CONFIG_FILE": str(self.sandbox.layout.clouds_yaml)}
        process = subprocess.Popen(
            [base.program("nvlink-sched"), "verify", "--image", "sandbox", "--host", HOST],
            env=base.environment(**settings, OS_CLOUD=base.ADMIN),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=base.heed_ctrl_c,
        )
        self.addCleanup(process.kill)
        base.wait_for(lambda: len(self.sandbox.guests()) == 2, "verify's servers")
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=base.TIMEOUT_S)[1]
        self.assertEqual(130, process.returncode, said)
        self.assertNotIn("Traceback", said)
        self.assertNothingLeft()

    def test_bad_input_starts_nothing(self):
        for args, words in (
            (["--image", "missing"], "missing"),
            (["--image", "sandbox", "--flavor", "gpu.a100.x3"], "Did you mean"),
            (["--image", "sandbox", "--host", "board-2"], "no GPU host"),
        ):
            self.assertIn(words, self.nvlink("verify", *args, exits=2).stderr)
        said = self.nvlink("verify", "--image", "sandbox", cloud=base.ALICE, exits=2).stderr
        self.assertIn("administrator", said)
        self.assertNothingLeft()

    def test_server_show(self):
        server = self.boot("gpu.a100.x2", cloud=base.ALICE, name="pair")
        printed = self.nvlink("server", "show", "pair", cloud=base.ALICE).stdout
        self.assertIn("gpu0: a100, linked to gpu1", printed)
        as_json = json.dumps(self.nvlink_json("server", "show", "pair", cloud=base.ALICE))
        self.assertNotRegex(printed + as_json, f"{HOST}|0000:")
        for key in ("pair", server.id):
            said = self.nvlink("server", "show", key, cloud=base.BOB, exits=2).stderr
            self.assertIn("There is no server", said)

        shown = self.nvlink_json("server", "show", "pair")
        self.assertEqual(HOST, shown["host"])
        self.assertEqual(
            self.guest(server).addresses, tuple(d["address"] for d in shown["devices"])
        )
        saved = pathlib.Path(self.useFixture(fixtures.TempDir()).path, "fleet.json")
        self.nvlink("snapshot", "save", saved)
        self.assertEqual(shown, self.nvlink_json("server", "show", "pair", "--snapshot", saved))
