"""blazar-manager and blazar-api in one process, to be run in a sandbox's directory."""

import gettext

from oslo_config import cfg
from oslo_log import log
from oslo_service import backend

from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import common, rpc


def main():
    backend.init_backend(backend.BackendType.THREADING)
    gettext.install("blazar")
    from blazar.api.v1 import app
    from blazar.db import api as database
    from blazar.manager import service
    from blazar.notification import notifier

    rpc.install()
    cfg.CONF([], project="blazar", default_config_files=["etc/blazar.conf"])
    log.setup(cfg.CONF, "blazar")
    notifier.init()
    database.setup_db()
    service.ManagerService().start()
    common.serve(SandboxFiles(), "blazar", app.make_app())


if __name__ == "__main__":
    main()
