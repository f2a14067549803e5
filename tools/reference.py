"""Print docs/reference.md from the code: `tox -e genconfig` writes it."""

import argparse
import ast
import inspect
import pathlib

from nvlink_sched import conf
from nvlink_sched.cli import main
from nvlink_sched.conf import policies
from nvlink_sched.queue import conf as queue_conf
from nvlink_sched.queue.api import app, openapi, rules

PACKAGE = pathlib.Path(conf.__file__).parents[1]

PUBLIC = {
    "scheduler": "all_filters all_weighers",
    "api.middleware": "filter_factory",
    "compute": "install",
    "fabric.hook": "main",
    "conf": "list_opts",
    "conf.policies": "list_rules",
    "exceptions": "Error DoesNotFit InputError",
    "topology.file": "load dump",
    "cloud.reader": "read",
    "fleet.snapshot": "Snapshot",
    "fleet.snapshot_file": "load dump",
    "fleet.fleet": "Fleet",
    "reports.capacity": "by_flavor by_model",
    "reports.explain": "flavor server",
    "reports.audit": "findings",
    "doctor": "examine",
    "operations.jobs": "Job",
    "operations.launch": "start",
}
"""The public Python interface: names by module."""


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
        summary = cell(parser.description.strip().splitlines()[0])
        yield f"\n### {name}\n{summary} It is {command.audience.value}.\n"
        calls = inspect.cleandoc(command.example).splitlines()
        yield "```\n" + "\n".join(f"nvlink-sched {call}" for call in calls) + "\n```"
        if arguments := own_arguments(parser):
            yield "\n| Argument | Meaning |\n|---|---|"
        for action in arguments:
            value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
            usage = cell(" ".join([", ".join(action.option_strings), value]))
            meaning = (action.help or "").replace("%(default)s", str(action.default))
            yield f"| `{usage}` | {cell(meaning)} |"


def options(module, group):
    yield "| Option | Default | Meaning |\n|---|---|---|"
    for option in dict(module.list_opts())[group]:
        default = "empty" if option.default in ([], {}) else f"`{option.default}`"
        yield f"| `{option.name}` | {default} | {cell(option.help)} |"


def queue_routes():
    yield "| Route | Does |\n|---|---|"
    for route in openapi.routes(app.with_routes()):
        yield f"| `{route.method} {route.path}` | {cell(route.endpoint.description)} |"


def policy_rules(module):
    yield "| Rule | Default | Allows |\n|---|---|---|"
    for rule in module.list_rules():
        yield f"| `{rule.name}` | `{rule.check_str}` | {cell(rule.description)} |"


def python_interface():
    """Read from the source, since some of these modules can be imported only beside Nova."""
    yield "| Below `nvlink_sched` | Meaning |\n|---|---|"
    for module, names in PUBLIC.items():
        path = PACKAGE.joinpath(*module.split("."))
        source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        defined = {getattr(node, "name", None): node for node in ast.parse(source.read_text()).body}
        for name in names.split():
            summary = ast.get_docstring(defined[name]).partition("\n\n")[0].replace("``", "`")
            yield f"| `{module}.{name}{parameters(defined[name])}` | {cell(summary)} |"


def parameters(node):
    if isinstance(node, ast.ClassDef):
        return ""
    names = [each.arg for each in node.args.args]
    names += [f"*{node.args.vararg.arg}"] if node.args.vararg else []
    return f"({', '.join(names)})"


def render():
    return "\n".join(
        [
            "# Reference",
            "Generated from the code by `tox -e genconfig`.\n",
            "## Options in nova.conf's `[nvlink]`",
            *options(conf, conf.GROUP),
            "\n## Policy rules",
            "For the [middleware](middleware.md)'s routes. Nova's `policy.yaml` overrides them.\n",
            *policy_rules(policies),
            "\n## The queue",
            "Options in `[queue]` of nvlink-queue.conf. The",
            "[sample](../etc/nvlink-queue.conf.sample) has `[api]` and `[service_auth]` too.\n",
            *options(queue_conf, "queue"),
            "\n/etc/nvlink-queue/policy.yaml overrides these rules.\n",
            *policy_rules(rules),
            "\n`GET /v1/openapi.json` has the bodies and parameters of these routes.\n",
            *queue_routes(),
            "\n## Python interface",
            "These names are public, with the types that they take and return. **Everything else",
            "in the package is internal**, and can change in any release.\n",
            *python_interface(),
            "\n## Commands",
            "Each is also `openstack nvlink ...`. `--os-cloud`, `clouds.yaml` and `OS_*` work as",
            "in `openstack`, and commands that print rows take `-f json`. The exit status is 0",
            'for fine, 1 for a finding or "does not fit", and 2 for "could not run".',
            *commands(),
        ]
    )


if __name__ == "__main__":
    print(render())
