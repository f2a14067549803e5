"""The WSGI application: request ids, a health check, Keystone's middleware and the routes."""

from __future__ import annotations

from typing import Any

import flask
from keystonemiddleware import auth_token
from oslo_config import cfg
from oslo_log import log as logging
from oslo_middleware import request_id
from oslo_policy import policy
from werkzeug import exceptions as http

from nvlink_sched.cloud import connection
from nvlink_sched.queue import schema
from nvlink_sched.queue.api import (
    calls,
    healthcheck,
    jobs,
    openapi,
    purge,
    reservations,
    rules,
    shares,
    status,
    submission,
)
from nvlink_sched.queue.logins import Logins
from nvlink_sched.queue.store.database import Database
from nvlink_sched.queue.watcher import Watcher

LOG = logging.getLogger(__name__)


def create(conf: cfg.ConfigOpts, database: Database, logins: Logins, watcher: Watcher) -> Any:
    enforcer = policy.Enforcer(conf)
    enforcer.register_defaults(rules.list_rules())
    enforcer.load_rules()  # Left to the first requests, they would race for it.

    app = with_routes()
    app.extensions[calls.SERVICE] = calls.ApiService(
        settings=conf.queue, database=database, logins=logins, watcher=watcher, enforcer=enforcer
    )
    with_login = auth_token.AuthProtocol(app, {"oslo_config_config": conf})
    without_login = dict.fromkeys(("", "/", "/v1", "/v1/", "/v1/openapi.json"), app)
    without_login["/healthcheck"] = healthcheck.application(conf)

    def by_path(environ: dict[str, Any], start_response: Any) -> Any:
        return without_login.get(environ.get("PATH_INFO", ""), with_login)(environ, start_response)

    return request_id.RequestId(by_path, conf)


def with_routes() -> flask.Flask:
    """The Flask application, without a database or a cloud behind it."""
    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = schema.MAX_BODY_BYTES
    app.register_error_handler(Exception, _failure)
    app.add_url_rule("/", "versions", lambda: {"versions": [_version()]})
    app.add_url_rule("/v1/", "version", lambda: {"version": _version()}, strict_slashes=False)
    app.add_url_rule("/v1/openapi.json", "openapi", lambda: openapi.document(app))
    for module in (submission, jobs, reservations, shares, purge, status):
        app.register_blueprint(module.BLUEPRINT, url_prefix="/v1")
    return app


def _version() -> dict[str, object]:
    link = {"rel": "self", "href": f"{flask.request.url_root}v1/"}
    return {"id": "v1.0", "status": "CURRENT", "links": [link]}


def _failure(error: Exception) -> flask.Response:
    if isinstance(error, http.RequestEntityTooLarge):
        fault = schema.Fault(413, f"A request has at most {schema.MAX_BODY_BYTES >> 10} KiB.")
    elif isinstance(error, http.HTTPException):
        fault = schema.Fault(error.code or 500, error.description or "")
    else:
        # What a service said to the queue's own login is not for a tenant.
        said = connection.describe(error)
        LOG.error("%s failed: %s", flask.request.endpoint, said or error, exc_info=said is None)
        fault = schema.Fault(
            503, "The queue cannot do this now. Try again, or ask your administrator."
        )
    return calls.json_response(schema.Failure(fault), fault.code)
