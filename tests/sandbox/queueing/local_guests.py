"""Run the real runner for each simulated guest of a sandbox."""

import base64
import contextlib
import pathlib
import threading

import fixtures
from openstack import exceptions as sdk

from tests import local_guest, shell
from tests.sandbox import base


class LocalGuests(fixtures.Fixture):
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.is_booting = True
        """False gives guests whose image never starts the runner."""

    def _setUp(self):
        self.disks = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self._cloud, self._running, over = self.sandbox.connect(), {}, threading.Event()

        def follow():
            while not over.wait(0.3):
                with contextlib.suppress(sdk.NotFoundException):
                    self._follow({guest.id: guest.host for guest in self.sandbox.guests()})
            self._follow({})

        thread = threading.Thread(target=follow)
        thread.start()
        self.addCleanup(self._cloud.close)
        self.addCleanup(thread.join)
        self.addCleanup(over.set)

    def _follow(self, hosts):
        for key in self._running.keys() - hosts.keys():
            self._running.pop(key).power_off()
        for key, host in hosts.items():
            server = self._cloud.compute.get_server(key)
            if server.user_data and self.is_booting and key not in self._running:
                console, user_data = (
                    self.sandbox.layout.console(host, key),
                    base64.b64decode(server.user_data),
                )
                self._running[key] = local_guest.LocalGuest(self.disks / key, console, user_data)
            if key in self._running:
                self._running[key].set_metadata(server.metadata)


class Saying:
    def say(self, *words, cloud=base.ALICE, exits=0):
        """Run a command of the tool. Unlike ``cli``, it takes words that have spaces."""
        result = shell.run(*words, OS_CLIENT_CONFIG_FILE=str(self.clouds_yaml), OS_CLOUD=cloud)
        self.assertEqual(exits, result.code, f"{words}\n{result.out}{result.err}")
        return result

    def submit_command(self, name, flags, command, **how):
        words = ("job", "submit", name, "--image", "sandbox", *flags.split(), "--command", command)
        result = self.say(*words, "-f", "json", **how)
        return result.err if result.code else result.rows["id"]

    def logs(self, name, *flags):
        return self.say("job", "logs", name, *flags).out

    def until_logged(self, name, text, times=1):
        def is_logged():
            is_over = self.cli(f"job show {name}", base.ALICE).rows["ended_at"]
            log = self.logs(name)
            self.assertTrue(log.count(text) >= times or not is_over, log)
            return log.count(text) >= times

        self.until(is_logged, f"{text!r} in the log")


class WithCommands(Saying):
    def setUp(self):
        super().setUp()
        self.guests = self.useFixture(LocalGuests(self.sandbox))
