"""Run the real commands in this process, on files in a scratch folder."""

import io
import json
import pathlib
import types

import fixtures
import testtools

from nvlink_sched.cli.setup import config, topology_edit, topology_slice
from nvlink_sched.cli.setup import topology as commands
from nvlink_sched.topology import file
from tests import samples

ROOT = pathlib.Path(__file__).resolve().parents[3]
EXAMPLES = ROOT / "etc" / "topologies"

COMMANDS = {
    "add": topology_edit.Add,
    "remove": topology_edit.Remove,
    "check": commands.Check,
    "discover": commands.Discover,
    "import": commands.Import,
    "render": config.Render,
    "show": commands.Show,
    "slice": topology_slice.Slice,
}


class TestCase(testtools.TestCase):
    _parsers = {}

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self._saved = 0

    def save(self, content, name=None):
        self._saved += 1
        path = self.folder / (name or f"input{self._saved}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def command(self, name, *args, exits=0):
        """Arguments that hold a line break, or are bytes, are saved as files first."""
        argv = [str(self.save(a) if isinstance(a, bytes) or "\n" in str(a) else a) for a in args]
        app = types.SimpleNamespace(
            stdout=io.StringIO(), stderr=io.StringIO(), options=types.SimpleNamespace(debug=False)
        )
        if name not in self._parsers:  # Loading cliff's formatters is slow.
            command = COMMANDS[name](app, None)
            self._parsers[name] = command, command.get_parser(name)
        command, parser = self._parsers[name]
        command.app, command.exit_code = app, 0
        self.status = command.run(parser.parse_args(argv))
        self.stderr = app.stderr.getvalue()
        self.assertNotIn("--debug shows where", self.stderr, "an unexpected exception")
        if exits is not None:
            self.assertEqual(exits, self.status, self.stderr)
        return app.stdout.getvalue()

    def groups(self, *args):
        rows = json.loads(self.command("show", "-f", "json", *args))
        return sorted((row["kind"], *row["gpus"]) for row in rows)

    def written(self, name, *args):
        return file.load(self.save(self.command(name, *args)))

    def kind(self, name, *args):
        (kind,) = self.written(name, *args).kinds
        return kind

    def assertRefuses(self, words, name, *args):
        self.assertEqual("", self.command(name, *args, exits=2))
        self.assertIn(words, self.stderr)

    def sample(self, name):
        return samples.path(name)
