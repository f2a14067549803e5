"""Add real Heat to a running sandbox: ``python -m nvlink_sched.sandbox.heat DIR``."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from nvlink_sched import exceptions
from nvlink_sched.sandbox import configs
from nvlink_sched.sandbox.cloud import Sandbox
from nvlink_sched.sandbox.layout import REGION


def installed() -> bool:
    return importlib.util.find_spec("heat") is not None


def start(sandbox: Sandbox) -> str:
    """Start Heat, enter it in the catalog, and give its address. It ends with the sandbox."""
    if not installed():
        raise exceptions.Error("Heat is not installed: pip install '.[sandbox,heat]'")
    if any(service.name == "heat" for service in sandbox.services()):
        raise exceptions.Error("This sandbox has had Heat added already.")
    port = sandbox.reserve_port()
    state = sandbox.state
    state.ports["heat"] = port
    sandbox.layout.save(state)
    configs.write_heat(sandbox.layout, state)
    sandbox.run_program("heat", [sys.executable, "-m", "nvlink_sched.sandbox.heat_service"])

    with sandbox.connect() as admin:
        identity: Any = admin.identity
        service = identity.create_service(name="heat", type="orchestration")
        url = f"{state.url('heat')}/v1/%(project_id)s"
        for interface in ("public", "internal"):
            identity.create_endpoint(
                service_id=service.id, interface=interface, region_id=REGION, url=url
            )
    return state.url("heat")


def main(arguments: list[str]) -> int:
    try:
        if len(arguments) != 1:
            raise exceptions.Error("Usage: python -m nvlink_sched.sandbox.heat SANDBOX_DIR")
        print(f"Heat is at {start(Sandbox(arguments[0]))}")
    except exceptions.Error as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
