import argparse
import contextlib
import io
import shlex
from importlib import metadata

import testtools

from nvlink_sched.cli import base, main
from nvlink_sched.cli.common import arguments, escaping
from tests import shell

# The global options of `openstack` that do not begin with --os-.
OPENSTACK_OPTIONS = ("--insecure", "--profile", "--timing", "--verify")


def entry_points(group):
    found = metadata.distribution("nvlink-sched").entry_points
    return {each.name: each for each in found if each.group == group}


class TestEveryCommand(testtools.TestCase):
    def parsers(self):
        app = main.Shell()
        for name, entry in entry_points("nvlink_sched.commands").items():
            command = entry.load()(app, None)
            yield name.replace("_", " "), command, command.get_parser(name)

    def test_is_in_the_openstack_client_too(self):
        own = {f"nvlink_{k}": e.value for k, e in entry_points("nvlink_sched.commands").items()}
        self.assertEqual(own, {k: e.value for k, e in entry_points("openstack.nvlink.v1").items()})

    def test_has_examples_that_parse(self):
        outer = main.Shell().parser
        for name, command, parser in self.parsers():
            self.assertIn(f"\n  nvlink-sched {name}", parser.format_help())
            for line in command.example.strip().splitlines():
                words = shlex.split(line.split(">")[0].split("|")[0], comments=True)
                words = outer.parse_known_args(words)[1]
                if words[: len(name.split())] == name.split():
                    complaint = io.StringIO()
                    with contextlib.suppress(SystemExit), contextlib.redirect_stderr(complaint):
                        parser.parse_args(words[len(name.split()) :])
                    self.assertEqual("", complaint.getvalue(), line)

    def test_has_no_option_that_a_global_one_would_swallow(self):
        taken = [*main.Shell().parser._option_string_actions, *OPENSTACK_OPTIONS]
        for name, _, parser in self.parsers():
            for option in set(parser._option_string_actions) - {"-h", "--help"}:
                self.assertEqual([], [t for t in taken if t.startswith(option)], name)

    def test_takes_both_spellings_of_a_zone_or_neither(self):
        both = {"--zone", "--availability-zone"}
        taken = [both.intersection(each._option_string_actions) for *_, each in self.parsers()]
        self.assertEqual([both] * 8, [each for each in taken if each])

    def test_help_tells_tenants_commands_from_administrators(self):
        for words in (["--help"], ["help"], []):
            shown = shell.run(*words)
            tenants, administrators, _ = shown.out.split("\nCommands for ")[1:]
            self.assertEqual(
                (0, True, True), (shown.code, "  launch " in tenants, "  defrag " in administrators)
            )
        self.assertIn("is for administrators.", shell.run("defrag", "--help").out)

    def test_bad_flags_exit_2_before_any_cloud_is_asked(self):
        for line, words in (
            ("flavor publish --gpus 0", "1 or more"),
            ("flavor publish --catalog f.yaml --gpus 2", "not in both"),
            ("flavor publish --catalog /nonexistent/f.yaml", "/nonexistent/f.yaml"),
            ("flavor publish --dedicate a=h1 --release a", "--release it"),
            ("flavor find --min-gpu-memory 40", "with a unit"),
            ("launch j --gpus 1 --image i --user-data /nonexistent", "cannot read"),
            ("launch j --gpus 1 --image i --user-data /dev/zero", "at most 49149 bytes"),
            ("launch j --gpus 1 --image i -c nope", "No recognized column"),
            ("quota set --default h100=default", "needs a number"),
            ("quota set --default h100=1 H100=2", "twice"),
            ("quota set --default h100=-2", "whole number"),
            ("usage --start 2020-02-02 --end 2020-01-01", "before --end"),
            ("usage --start yesterday", "not a time"),
            ("usage --price h100=nan", "not a price"),
        ):
            result = shell.run(*line.split(), OS_CLOUD="never-asked")
            self.assertEqual((2, ""), result[:2], line)
            self.assertIn(words, result.err)


class TestValues(testtools.TestCase):
    def test_sizes_and_durations(self):
        sizes = ("40G", "40gb", "40 GiB", "40Gi", "40960M")
        self.assertEqual({40960}, set(map(arguments.mib, sizes)))
        self.assertEqual({5400}, set(map(arguments.seconds, ("5400", "90m", "1h30m", "1.5H"))))
        for text in ("", "-1G", "inf", "nan", "1e9s", "h"):
            self.assertRaises(argparse.ArgumentTypeError, arguments.mib, text)
            self.assertRaises(argparse.ArgumentTypeError, arguments.seconds, text)

    def test_a_name_that_the_locale_cannot_spell(self):
        class Names(base.Lister):
            def take_action(self, parsed_args):
                return ["name"], [["Zürich"]]

        app = main.Shell(stdout=io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
        command = Names(app, None)
        self.assertEqual(0, command.run(command.get_parser("x").parse_args(["-f", "value"])))
        self.assertEqual(b"Z\\xfcrich\n", app.stdout.buffer.getvalue())

    def test_text_stays_text(self):
        for value, formatter, shown in (
            ("=1+1", "csv", "'=1+1"),
            (" @x", "csv", "' @x"),
            (["-a", "b"], "csv", "'-a, b"),
            (-1, "csv", -1),
            ("a\x1b[2J\r\u202e", "table", "a\\x1b[2J\\r\\u202e"),
            ("a\nb", "value", "a b"),
            ("=\x1b", "json", "=\x1b"),
            ("Zürich", "table", "Zürich"),
        ):
            self.assertEqual(shown, escaping.show(value, formatter))
