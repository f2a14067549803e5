"""MariaDB and RabbitMQ for the production shape: private instances of the installed programs."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import time

from nvlink_sched import exceptions
from nvlink_sched.sandbox import requirements
from nvlink_sched.sandbox.layout import DATABASES, SandboxFiles

SERVICES = ("mariadb", "rabbitmq")
PORTS = (*SERVICES, "epmd", "erlang")

_PROGRAMS = ("mariadbd", "mariadb-install-db", "rabbitmq-server", "epmd")


def check_installed() -> None:
    requirements.check("pymysql")
    for name in _PROGRAMS:
        _find(name)


def mariadb(layout: SandboxFiles) -> None:
    state = layout.load()
    data = layout.root / "db" / "mariadb"
    common = ["--no-defaults", f"--datadir={data}", "--skip-name-resolve"]
    if os.getuid() == 0:
        common.append("--user=root")  # MariaDB runs as root only when told to.
    common.append("--innodb-log-file-size=16M")
    if not data.exists():
        subprocess.run([_find("mariadb-install-db"), *common, "--skip-test-db"], check=True)
    user = "'openstack'@'127.0.0.1'"
    statements = [f"CREATE USER IF NOT EXISTS {user} IDENTIFIED BY '{state.passwords['mariadb']}';"]
    for name in DATABASES:
        statements.append(f"CREATE DATABASE IF NOT EXISTS {name} CHARACTER SET utf8;")
        statements.append(f"GRANT ALL ON {name}.* TO {user};")
    (layout.etc / "mariadb.sql").write_text("\n".join(statements) + "\n")
    server = subprocess.Popen(
        [
            _find("mariadbd"),
            *common,
            "--bind-address=127.0.0.1",
            f"--port={state.ports['mariadb']}",
            "--socket=mariadb.sock",
            f"--init-file={layout.etc / 'mariadb.sql'}",
            "--max-connections=1000",
            "--innodb-flush-log-at-trx-commit=2",
        ]
    )
    _watch(layout, "mariadb", server)


def rabbitmq(layout: SandboxFiles) -> None:
    state = layout.load()
    home = layout.root / "db" / "rabbitmq"
    home.mkdir(exist_ok=True)
    (home / "plugins").write_text("[].\n")
    (home / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = 127.0.0.1:{state.ports['rabbitmq']}\n"
        "distribution.listener.interface = 127.0.0.1\n"
        "default_user = openstack\n"
        f"default_pass = {state.passwords['rabbitmq']}\n"
    )
    # Every path is set, or RabbitMQ would use the settings and data of the machine's own broker.
    os.environ.update(
        HOME=str(home),
        ERL_EPMD_ADDRESS="127.0.0.1",
        ERL_EPMD_PORT=str(state.ports["epmd"]),
        ERL_AFLAGS="-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none",
        RABBITMQ_NODENAME="sandbox@localhost",
        RABBITMQ_DIST_PORT=str(state.ports["erlang"]),
        RABBITMQ_CONF_ENV_FILE=str(home / "absent"),
        RABBITMQ_ADVANCED_CONFIG_FILE=str(home / "absent.config"),
        RABBITMQ_CONFIG_FILE=str(home / "rabbitmq.conf"),
        RABBITMQ_CONFIG_FILES=str(home / "conf.d"),
        RABBITMQ_ENABLED_PLUGINS_FILE=str(home / "plugins"),
        RABBITMQ_MNESIA_BASE=str(home / "mnesia"),
        RABBITMQ_LOG_BASE=str(home),
        RABBITMQ_LOGS="-",
    )
    subprocess.Popen([_find("epmd")])
    _watch(layout, "rabbitmq", subprocess.Popen([_find("rabbitmq-server")]))


def _watch(layout: SandboxFiles, name: str, server: subprocess.Popen[bytes]) -> None:
    """Create the ready file once the server listens, and raise when the server exits."""
    address = ("127.0.0.1", layout.load().ports[name])
    while server.poll() is None and not layout.ready(name).exists():
        time.sleep(0.2)
        with socket.socket() as probe:
            if not probe.connect_ex(address):
                layout.ready(name).touch()
    raise exceptions.Error(f"{name} ended with status {server.wait()}.")


def _find(name: str) -> str:
    path = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin")
    if path is None:
        raise exceptions.Error(
            f"--production needs {name}. On Debian: "
            "apt-get install mariadb-server-core mariadb-client-core rabbitmq-server"
        )
    # Debian's wrapper would switch to the user of the machine's own broker.
    folder, target = os.path.split(os.path.realpath(path))
    return os.path.join(folder, name) if target == "rabbitmq-script-wrapper" else path
