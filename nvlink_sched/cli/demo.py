"""``demo``."""

from __future__ import annotations

import argparse
import functools
import shlex
from typing import TYPE_CHECKING, Any

from nvlink_sched.cli import base
from nvlink_sched.cli import sandbox as sandbox_cli
from nvlink_sched.cli.flavors import publish
from nvlink_sched.cli.maintenance import defrag
from nvlink_sched.cli.queue import job, queue_admin, results, submit
from nvlink_sched.topology import examples

if TYPE_CHECKING:
    from nvlink_sched.sandbox.cloud import Sandbox

_COMMANDS: dict[str, type[base.Command]] = {
    "flavor publish": publish.Publish,
    "job submit": submit.Submit,
    "job logs": results.Logs,
    "job show": job.Show,
    "queue show": queue_admin.Show,
    "defrag": defrag.Defrag,
}


class Demo(base.Command):
    """Boot GPU servers in a throwaway OpenStack, and draw which GPUs each got.

    Exits 1 if a server was split although the plugin was on, or if the queue's
    job did not get its host. Where real guests can run, that job runs a command.
    """

    audience = base.Audience.NO_CLOUD
    example = """
        demo
        demo --stock
        demo --queue
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_mutually_exclusive_group().add_argument
        add("--stock", action="store_true", help="make the same requests of plain Nova")
        add("--queue", action="store_true", help="another story: a job waits for a whole host")

    def take_action(self, args: argparse.Namespace) -> None:
        sandbox = sandbox_cli.open_sandbox(None)
        from nvlink_sched.sandbox import demo, options, queue_demo
        from nvlink_sched.sandbox.real import requirements

        hosts = examples.hgx(2 if args.queue else 1)
        is_real = args.queue and requirements.obstacle(sandbox.layout.root) is None
        wanted = options.Options(hosts, stock=args.stock, queue=args.queue, real_guests=is_real)
        # A failed start leaves its directory, for the log that the error names.
        sandbox_cli.start(sandbox, wanted, self.note)
        try:
            if args.stock:
                demo.create_plain_flavors(sandbox)
            else:
                self._publish(sandbox)
            if args.queue:
                run = functools.partial(self._run, sandbox)
                self.exit_code = int(not queue_demo.tell(sandbox, self._say, run))
                return
            split = demo.Story(sandbox, self._say).tell()
        finally:
            sandbox.down()
        who = "Plain Nova" if args.stock else "With nvlink-sched, Nova"
        self._say(f"\n{who} split {', '.join(split) or 'no server'}.")
        self.exit_code = int(bool(split) and not args.stock)

    def _say(self, line: str) -> None:
        print(line, file=self.app.stdout, flush=True)

    def _publish(self, sandbox: Sandbox) -> None:
        self._say("\n$ nvlink-sched flavor publish --apply")
        for row in self._run(sandbox, "sandbox", "flavor publish --apply"):
            self._say("  {action} {kind} {name}  {detail}".format(**row).rstrip())

    def _run(self, sandbox: Sandbox, cloud: str, line: str) -> list[dict[str, Any]]:
        name = next(each for each in _COMMANDS if line.startswith(each))
        command: Any = _COMMANDS[name](self.app, self.app_args)
        # Whatever cloud the environment names, the demo must not touch it.
        command.connect = lambda *_: sandbox.connect(cloud)
        arguments = command.get_parser(name).parse_args(shlex.split(line[len(name) :]))
        if (answer := command.take_action(arguments)) is None:
            return []  # It has printed its own output.
        columns, data = answer
        rows = [data] if isinstance(command, base.ShowOne) else data
        return [dict(zip(columns, row)) for row in rows]
