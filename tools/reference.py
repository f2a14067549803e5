"""Print docs/reference.md from the code: `tox -e genconfig` writes it."""

import argparse
import inspect

from nvlink_sched import conf
from nvlink_sched.cli import main


def cell(text):
    return " ".join(str(text).split()).replace("|", "\\|").replace("%%", "%")


def own_arguments(parser):
    """Those that the command defines, without cliff's output options."""
    groups = (group for group in parser._action_groups if "formatter" not in group.title.lower())
    ours = [action for group in groups for action in group._group_actions]
    return [each for each in ours if each.dest != "help" and each.help != argparse.SUPPRESS]


def commands():
    shell = main.Shell()
    for name, entry_point in sorted(shell.command_manager):
        if name in ("help", "complete"):
            continue
        command = entry_point.load()(shell, None)
        parser = command.get_parser(name)
        yield f"\n### {name}\n{cell(parser.description.strip().splitlines()[0])}\n"
        calls = inspect.cleandoc(command.example).splitlines()
        yield "```\n" + "\n".join(f"nvlink-sched {call}" for call in calls) + "\n```"
        if arguments := own_arguments(parser):
            yield "\n| Argument | Meaning |\n|---|---|"
        for action in arguments:
            value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
            usage = cell(" ".join([*action.option_strings[-1:], value]))
            meaning = (action.help or "").replace("%(default)s", str(action.default))
            yield f"| `{usage}` | {cell(meaning)} |"


def options():
    yield "| Option | Default | Meaning |\n|---|---|---|"
    for _, found in conf.list_opts():
        for option in found:
            default = "empty" if option.default == [] else f"`{option.default}`"
            yield f"| `{option.name}` | {default} | {cell(option.help)} |"


def render():
    return "\n".join(
        [
            "# Reference",
            "Generated from the code by `tox -e genconfig`.\n",
            "## Options in nova.conf's `[nvlink]`",
            *options(),
            "\n## Commands",
            "Each is also `openstack nvlink ...`. `--os-cloud`, `clouds.yaml` and `OS_*` work as",
            "in `openstack`, and commands that print rows take `-f json`. The exit status is 0",
            'for fine, 1 for a finding or "does not fit", and 2 for "could not run".',
            *commands(),
        ]
    )


if __name__ == "__main__":
    print(render())
