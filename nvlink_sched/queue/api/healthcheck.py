"""``GET /healthcheck``, which tells a load balancer whether this copy reaches its database."""

from __future__ import annotations

from typing import Any

from oslo_config import cfg
from oslo_log import log as logging
from oslo_middleware import healthcheck
from oslo_middleware.healthcheck import opts, pluginbase

from nvlink_sched.queue.store.database import Database

LOG = logging.getLogger(__name__)


class DatabaseCheck(pluginbase.HealthcheckBaseExtension):
    def __init__(self, oslo_conf: cfg.ConfigOpts, conf: dict[str, Any]) -> None:
        super().__init__(oslo_conf, conf)
        self._database = Database(oslo_conf)

    def healthcheck(self, server_port: int) -> pluginbase.HealthcheckResult:
        try:
            self._database.queue_id()
        except Exception as error:
            # Anyone may ask, so the database's own words go only to the log.
            LOG.error("The health check cannot read the database: %s", error)
            return pluginbase.HealthcheckResult(False, "The database cannot be read.")
        return pluginbase.HealthcheckResult(True, "OK")


def application(conf: cfg.ConfigOpts) -> Any:
    conf.register_opts(opts.HEALTHCHECK_OPTS, "healthcheck")
    conf.set_default("backends", ["nvlink_queue_database"], "healthcheck")
    return healthcheck.Healthcheck(None, conf)
