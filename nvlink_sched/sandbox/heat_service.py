"""heat-engine and heat-api in one process, which ``heat.start`` runs in the sandbox's directory."""

from __future__ import annotations

from oslo_config import cfg
from oslo_log import log
from oslo_service import backend

from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import common, rpc


def main() -> None:
    # Heat's modules pick their concurrency as they are imported.
    backend.init_backend(backend.BackendType.THREADING)
    from heat.common import config, messaging
    from heat.db import migration
    from heat.rpc import api

    layout = SandboxFiles()
    rpc.install()
    log.register_options(cfg.CONF)
    cfg.CONF([], project="heat", prog="heat-api", default_config_files=["etc/heat.conf"])
    log.setup(cfg.CONF, "heat")
    config.set_config_defaults()
    messaging.setup()
    common.create_databases(layout, "heat")
    migration.db_sync()

    from heat.engine import service

    service.EngineService(cfg.CONF.host, api.ENGINE_TOPIC).start()
    common.serve(layout, "heat", config.load_paste_app())


if __name__ == "__main__":
    main()
