"""``fabric``: the libvirt hook for Fabric Manager. These commands run on the compute host."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common.arguments import DURATION
from nvlink_sched.fabric import fmpm, script, session, settings, survey, wiring
from nvlink_sched.model.topology import HostKind
from nvlink_sched.topology import file, lookup

PERSISTENCED_SOCKET = "/run/nvidia-persistenced/socket"

_COLUMNS = ("Partition", "Active", "GPUs", "Modules", "Server", "Guest", "Status")


class _OnHook(base.Command):
    audience = base.Audience.NO_CLOUD

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--hook",
            metavar="PATH",
            default=settings.HOOK,
            help="the hook's file (default: %(default)s)",
        )


class Install(_OnHook):
    """Install the libvirt hook that activates each guest's NVSwitch partition."""

    example = """
        fabric install topology.yaml
        fabric install topology.yaml --fm-host 192.0.2.10 --service-vm fabric-manager
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add = parser.add_argument
        add("files", metavar="FILE", nargs="+", help="topology file")
        add("--host", metavar="NAME", help="this host in the topology (default: its host name)")
        add(
            "--fmpm",
            metavar="COMMAND",
            default="fmpm",
            help="NVIDIA's client, or a command that reaches it (default: %(default)s)",
        )
        add("--fm-host", metavar="ADDRESS", help="where Fabric Manager listens, if not on loopback")
        add("--service-vm", metavar="NAME", help="the libvirt guest that runs Fabric Manager")
        add(
            "--timeout",
            default=settings.TIMEOUT,
            help="how long a start may wait for Fabric Manager (default: %(default)gs)",
            **DURATION,
        )
        for flag, default, meaning in (
            ("--python", sys.executable, "the Python that runs the hook"),
            ("--state-dir", settings.STATE_DIR, "where the hook keeps its state and lock"),
            ("--libvirt-run-dir", settings.LIBVIRT_RUN_DIR, "where libvirt lists running guests"),
            ("--libvirt-config-dir", settings.LIBVIRT_CONFIG_DIR, "where it keeps definitions"),
        ):
            shown = "this one" if flag == "--python" else "%(default)s"
            text = f"{meaning} (default: {shown})"
            add(flag, metavar="PATH", type=os.path.abspath, default=default, help=text)
        add(
            "--no-check",
            action="store_true",
            help="try neither that Python nor Fabric Manager, as for another machine's hook",
        )

    def take_action(self, args: argparse.Namespace) -> None:
        if not 1 <= args.timeout <= 300:
            raise exceptions.Error("--timeout must be between 1 second and 5 minutes.")
        kind = _kind(args.files, args.host)
        modules = wiring.modules(kind)
        if not modules:
            self.note(f"{kind.name} has no NVSwitch, so it needs no hook. Nothing was installed.")
            return
        host = settings.Settings(
            modules,
            _fmpm_command(args),
            timeout=args.timeout,
            service_vm=args.service_vm,
            state_dir=args.state_dir,
            libvirt_run_dir=args.libvirt_run_dir,
            libvirt_config_dir=args.libvirt_config_dir,
        )
        missing = [] if args.no_check else _check(kind, host, args.python)
        script.write(args.hook, host, args.python)
        self.note(f"Installed {args.hook} for {len(modules)} GPUs.")
        # A plain reload fails where systemd has let an idle libvirtd end.
        reload = "systemctl try-reload-or-restart libvirtd"
        self.note(f"Reload libvirt, which looks for hooks only then: {reload}")
        if not args.no_check and os.path.exists(PERSISTENCED_SOCKET):
            self.note(
                "nvidia-persistenced is running. It keeps the GPUs open, so libvirt cannot take "
                "them from NVIDIA's driver: systemctl disable --now nvidia-persistenced"
            )
        for group in missing:
            self.exit_code = 1
            self.note(
                f"GPUs {', '.join(host.addresses(group))} are a set in the topology but no "
                "partition: a server placed on them will not start. Compare it with `fmpm -l`."
            )


class Uninstall(_OnHook):
    """Remove the libvirt hook. Partitions stay as they are."""

    example = "fabric uninstall"

    def take_action(self, args: argparse.Namespace) -> None:
        if script.remove(args.hook):
            self.note(f"Removed {args.hook}. Partitions are no longer activated or deactivated.")
        else:
            self.note(f"There is no hook at {args.hook}.")


class Status(_OnHook, base.Lister):
    """Compare this host's guests, the hook's state and Fabric Manager."""

    example = "fabric status"

    def take_action(self, args: argparse.Namespace) -> base.Table:
        host = script.read(args.hook)
        return _COLUMNS, [_cells(host, row) for row in self._survey(host)]

    def _survey(self, host: settings.Settings) -> list[survey.Row]:
        with session.begin(host, fmpm.run, rebuild=True) as turn:
            try:
                rows = survey.rows(turn)
            except fmpm.NotReady as error:
                raise exceptions.Error(f"{error} Run `fabric sync --apply`.") from error
        if turn.damaged:
            self.note("The hook's state file is damaged, so no guest with GPUs can start.")
        if turn.damaged or any(row.status in survey.ACTIONS for row in rows):
            self.note("`fabric sync --apply` mends this.")
        if turn.damaged or not all(row.fine for row in rows):
            self.exit_code = 1
        return rows


class Sync(Status):
    """Bring the hook's state and Fabric Manager into line with the running guests."""

    example = """
        fabric sync
        fabric sync --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--apply", action="store_true", help="act; without it, show the plan")

    def take_action(self, args: argparse.Namespace) -> base.Table:
        host = script.read(args.hook)
        if args.apply:
            results = [(row, self._result(row, error)) for row, error in self._mend(host)]
        else:
            results = [(row, "planned") for row in self._survey(host) if not row.fine]
        rows = [
            (*_cells(host, row), survey.ACTIONS[row.status], result)
            if row.status in survey.ACTIONS
            else (*_cells(host, row), None, "left alone")
            for row, result in results
        ]
        return (*_COLUMNS, "Action", "Result"), rows

    def _mend(self, host: settings.Settings) -> list[tuple[survey.Row, str | None]]:
        return session.patiently(
            host,
            fmpm.run,
            survey.mend,
            rebuild=True,
            on_restore=lambda: self.note("Gave Fabric Manager the list of active partitions."),
        )

    def _result(self, row: survey.Row, error: str | None) -> str:
        if error or row.status not in survey.ACTIONS:
            self.exit_code = 1
        elif row.status == survey.INACTIVE and row.guest:
            self.note(f"Check NVLink inside {row.guest.uuid}, and hard-reboot it if it is down.")
        return error or "done"


def _cells(host: settings.Settings, row: survey.Row) -> tuple[object, ...]:
    holder = row.partition or row.guest
    modules = sorted(holder.modules) if holder else []
    guest = row.guest or row.claim
    return (
        row.partition.id if row.partition else None,
        bool(row.partition and row.partition.active),
        host.addresses(modules),
        modules,
        guest.uuid if guest else None,
        guest.name if guest else None,
        row.status,
    )


def _kind(files: list[str], host: str | None) -> HostKind:
    topology = file.load(*files)
    name = lookup.own_name(topology, host or lookup.hostname())
    # Not even a file's only kind is assumed: module order differs between look-alike servers.
    if kind := topology.kind_of(name):
        return kind
    raise exceptions.Error(
        f"The topology has no host {name!r}. Add it there, or name this host with --host."
    )


def _fmpm_command(args: argparse.Namespace) -> tuple[str, ...]:
    try:
        program, *rest = shlex.split(args.fmpm)
    except ValueError:
        raise exceptions.Error(f"--fmpm {args.fmpm!r} is not a command.") from None
    if not args.no_check:
        # libvirt's PATH is not the caller's.
        found = shutil.which(program)
        if found is None:
            raise exceptions.Error(
                f"{program} is not installed. Build it from NVIDIA's Fabric-Manager-Client, or "
                "name it with --fmpm."
            )
        program = os.path.abspath(found)
    return (program, *rest, *(["--hostname", args.fm_host] if args.fm_host else []))


def _check(kind: HostKind, host: settings.Settings, python: str) -> list[frozenset[int]]:
    """A hook that cannot work would stop every GPU guest, so try it before it goes in."""
    probe = [python, "-I", "-c", "import nvlink_sched.fabric.hook"]
    if not shutil.which(python) or subprocess.run(probe, capture_output=True).returncode:
        raise exceptions.Error(
            f"`{python} -I` cannot import nvlink_sched. Install it there, or name another --python."
        )
    try:
        with session.begin(host, fmpm.run, rebuild=True) as turn:
            table = turn.client.partitions()
    except fmpm.Failed as error:
        raise exceptions.Error(f"{error} Nothing was installed; --no-check skips this.") from error
    return wiring.missing(kind, table)
