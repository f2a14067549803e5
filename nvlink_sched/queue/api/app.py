"""The WSGI application: Keystone's middleware in front of the routes."""

from __future__ import annotations

import functools
from typing import Any

import flask
import msgspec
from keystonemiddleware import auth_token
from oslo_config import cfg
from oslo_context import context
from oslo_log import log as logging
from oslo_policy import policy
from werkzeug import exceptions as http

from nvlink_sched.cloud import connection
from nvlink_sched.queue import schema
from nvlink_sched.queue.api import figures, jobs, openapi, purge, reservations, rules, shares
from nvlink_sched.queue.api.calls import Call, Route, Service
from nvlink_sched.queue.logins import Logins
from nvlink_sched.queue.store.database import Database
from nvlink_sched.queue.watch import Watcher

LOG = logging.getLogger(__name__)

ROUTES: list[Route] = [
    route for part in (jobs, reservations, shares, purge, figures) for route in part.ROUTES
]
_PUBLIC = ("", "/", "/v1", "/v1/", "/v1/openapi.json")


def create(conf: cfg.ConfigOpts, database: Database, logins: Logins, watcher: Watcher) -> Any:
    enforcer = policy.Enforcer(conf)
    enforcer.register_defaults(rules.list_rules())
    enforcer.load_rules()  # Left to the first requests, they would race for it.
    service = Service(conf.queue, database, logins, watcher, enforcer)

    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = schema.MAX_BODY_BYTES
    app.register_error_handler(Exception, _failure)
    app.add_url_rule("/", "versions", lambda: {"versions": [_version()]})
    app.add_url_rule("/v1/", "version", lambda: {"version": _version()}, strict_slashes=False)
    app.add_url_rule("/v1/openapi.json", "openapi", functools.partial(openapi.document, ROUTES))
    for route in ROUTES:
        view = functools.partial(_serve, service, route)
        app.add_url_rule(
            route.path.replace("{id}", "<key>"), route.name, view, methods=[route.method]
        )
    guarded = auth_token.AuthProtocol(app, {"oslo_config_config": conf})

    def application(environ: dict[str, Any], start_response: Any) -> Any:
        is_public = environ.get("PATH_INFO", "") in _PUBLIC
        return (app if is_public else guarded)(environ, start_response)

    return application


def _version() -> dict[str, object]:
    link = {"rel": "self", "href": f"{flask.request.url_root}v1/"}
    return {"id": "v1.0", "status": "CURRENT", "links": [link]}


def _serve(service: Service, route: Route, **in_path: str) -> flask.Response:
    request = flask.request
    # The middleware lets a request without a token through if delay_auth_decision is on.
    if request.environ.get("HTTP_X_IDENTITY_STATUS") != "Confirmed":
        raise http.Unauthorized("Log in first.")
    caller = context.RequestContext.from_environ(request.environ)
    if not caller.project_id:
        raise http.Forbidden("Log in with a token for a project.")
    if unknown := sorted(request.args.keys() - route.query.keys()):
        raise http.BadRequest(f"There is no parameter {unknown[0][:60]!r} here.")
    call = Call(service, caller, request.environ["keystone.token_auth"], request.args)
    body: list[object] = []
    if route.body:
        try:
            body.append(msgspec.json.decode(request.get_data() or b"{}", type=route.body))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise http.BadRequest(f"The request is not valid: {str(error)[:300]}.") from None
    answer = _json(route.handler(call, *body, *in_path.values()), route.status)
    answer.headers["X-OpenStack-Request-ID"] = caller.request_id
    return answer


def _json(value: msgspec.Struct, status: int) -> flask.Response:
    return flask.Response(msgspec.json.encode(value), status, content_type="application/json")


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
    return _json(schema.Failure(fault), fault.code)
