"""One call to the API: who makes it, what the caller may do, and its JSON."""

from __future__ import annotations

import dataclasses
import inspect
import re
import typing
from typing import Any, Callable, Mapping

import flask
import msgspec
import sqlalchemy as sa
from oslo_context import context
from oslo_policy import policy
from werkzeug import exceptions as http

from nvlink_sched.files.text import quote
from nvlink_sched.queue import schema
from nvlink_sched.queue.logins import Logins
from nvlink_sched.queue.store.database import Database
from nvlink_sched.queue.store.rows import Record, Rows
from nvlink_sched.queue.watcher import Watcher

SERVICE = "nvlink_queue"
"""The key of the ``ApiService`` among the Flask application's extensions."""

LISTING = {
    "all_projects": "true lists every project's, for an administrator",
    "project_id": "another project than the caller's",
    "all": "true includes those that are over",
    "name": "only those of this name",
    "marker": "the last page's next",
}


class Endpoint:
    """A view that needs a login. The annotations of its handler give its JSON types.

    The handler takes the ``Call``, then the path's variables and ``body`` by name.
    """

    def __init__(self, handler: Callable[..., Any], status: int, query: Mapping[str, str]) -> None:
        self.handler, self.status, self.query = handler, status, query
        self.__name__ = handler.__name__
        self.description = inspect.getdoc(handler) or ""
        types = typing.get_type_hints(handler)
        self.body_type: type | None = types.get("body")
        self.answer_type: type = types["return"]

    def __call__(self, **arguments: object) -> flask.Response:
        request = flask.request
        # The middleware lets a request without a token through if delay_auth_decision is on.
        if request.environ.get("HTTP_X_IDENTITY_STATUS") != "Confirmed":
            raise http.Unauthorized("Log in first.")
        caller = context.RequestContext.from_environ(request.environ)
        if not caller.project_id:
            raise http.Forbidden("Log in with a token for a project.")
        if unknown := sorted(request.args.keys() - self.query.keys()):
            raise http.BadRequest(f"There is no parameter {unknown[0][:60]!r} here.")

        if self.body_type:
            try:
                text = request.get_data() or b"{}"
                arguments["body"] = msgspec.json.decode(text, type=self.body_type)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise http.BadRequest(f"The request is not valid: {str(error)[:300]}.") from None
        call = Call(
            service=flask.current_app.extensions[SERVICE],
            caller=caller,
            token=request.environ["keystone.token_auth"],
            query=request.args,
        )
        return json_response(self.handler(call, **arguments), self.status)


def endpoint(
    status: int = 200, query: Mapping[str, str] | None = None
) -> Callable[[Callable[..., Any]], Endpoint]:
    """:param query: the meaning of each query parameter that is allowed."""
    return lambda handler: Endpoint(handler, status, query or {})


def json_response(value: object, status: int) -> flask.Response:
    return flask.Response(msgspec.json.encode(value), status, content_type="application/json")


@dataclasses.dataclass(frozen=True)
class ApiService:
    settings: Any
    database: Database
    logins: Logins
    watcher: Watcher
    enforcer: policy.Enforcer


@dataclasses.dataclass(frozen=True)
class Call:
    service: ApiService
    caller: context.RequestContext
    token: Any
    """A keystoneauth plugin that acts as the caller."""
    query: Mapping[str, str]

    @property
    def project_id(self) -> str:
        return self.caller.project_id or ""

    def may(self, rule: str, project_id: str | None = None) -> bool:
        target = {"project_id": project_id or self.project_id}
        return bool(self.service.enforcer.authorize(rule, target, self.caller))

    def require(self, rule: str, project_id: str | None = None) -> None:
        if not self.may(rule, project_id):
            raise http.Forbidden(f"Policy doesn't allow {rule}. Ask your administrator.")

    def flag(self, name: str) -> bool:
        value = self.query.get(name, "false").lower()
        if value not in ("true", "false"):
            raise http.BadRequest(f"{name} must be true or false.")
        return value == "true"

    def number(self, name: str) -> int:
        value = self.query.get(name, "0")
        if not re.fullmatch("[0-9]{1,18}", value):
            raise http.BadRequest(f"{name} must be a whole number.")
        return int(value)

    def project_asked_about(self, rule: str) -> str | None:
        """The id of the project that the query is about; None for all projects."""
        if self.flag("all_projects"):
            self.require("all_projects")
            return None
        project_id = self.query.get("project_id") or self.project_id
        self.require(rule, project_id)
        return project_id

    def visible(self, connection: sa.Connection, rows: Rows[Record], kind: str, key: str) -> Record:
        """Get a record. Another project's record gets the same 404 as a missing record."""
        found = rows.get(connection, key)
        if found is None or not self.may(f"{kind}:show", found.project_id):
            raise http.NotFound(f"There is no {kind} {quote(key)}.")
        return found

    def page(
        self,
        connection: sa.Connection,
        rows: Rows[Record],
        kind: str,
        is_live: Any,
        is_named: Callable[[str], Any] | None = None,
    ) -> tuple[list[Record], str | None]:
        """What the parameters of ``LISTING`` select, and the marker of the next page."""
        where = [] if self.flag("all") else [is_live]
        if project_id := self.project_asked_about(f"{kind}:show"):
            where.append(rows.c.project_id == project_id)
        if "name" in self.query:
            name = self.query["name"]
            where.append(is_named(name) if is_named else rows.c.name == name)
        if "marker" in self.query:
            where.append(rows.after(self.visible(connection, rows, kind, self.query["marker"])))
        found = rows.find(connection, *where, limit=schema.PAGE)
        return found, found[-1].id if len(found) == schema.PAGE else None
