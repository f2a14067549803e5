"""The API's OpenAPI document, from its routes and the types that they check against."""

from __future__ import annotations

import re
from typing import Any, Mapping, NamedTuple

import flask
import msgspec

from nvlink_sched.queue import schema
from nvlink_sched.queue.api.calls import Endpoint


class Route(NamedTuple):
    name: str
    method: str
    path: str
    endpoint: Endpoint


def routes(app: flask.Flask) -> list[Route]:
    """The routes that need a login, with their paths in OpenAPI's spelling."""
    return [
        Route(name.replace(".", "_"), method, re.sub("<.*?>", "{id}", rule.rule), view)
        for name, view in app.view_functions.items()
        if isinstance(view, Endpoint)
        for rule in app.url_map.iter_rules(name)
        for method in (rule.methods or set()) - {"HEAD", "OPTIONS"}
    ]


def document(app: flask.Flask) -> dict[str, Any]:
    endpoints = (route.endpoint for route in routes(app))
    used = (kind for each in endpoints for kind in (each.body_type, each.answer_type) if kind)
    kinds = list(dict.fromkeys([schema.Failure, *used]))
    references, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    content = {
        kind: {"content": {"application/json": {"schema": reference}}}
        for kind, reference in zip(kinds, references)
    }
    paths: dict[str, dict[str, Any]] = {}
    for route in routes(app):
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, content)
    token = {"type": "apiKey", "in": "header", "name": "X-Auth-Token"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "nvlink-queue", "version": "1.0"},
        "security": [{"keystone": []}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"keystone": token}},
    }


def _operation(route: Route, content: Mapping[type, Mapping[str, Any]]) -> dict[str, Any]:
    endpoint = route.endpoint
    summary, _, description = endpoint.description.partition("\n\n")
    text = {"schema": {"type": "string"}}
    parameters: list[dict[str, Any]] = []
    if "{id}" in route.path:
        parameters.append({"name": "id", "in": "path", "required": True, **text})
    for name, meaning in endpoint.query.items():
        parameters.append({"name": name, "in": "query", "description": meaning, **text})
    body = {}
    if endpoint.body_type:
        body["requestBody"] = {"required": True, **content[endpoint.body_type]}
    return {
        "operationId": route.name,
        "summary": summary,
        "description": description,
        "parameters": parameters,
        **body,
        "responses": {
            str(endpoint.status): {
                "description": "Done, or under way.",
                **content[endpoint.answer_type],
            },
            "default": {"description": "A refusal or a failure.", **content[schema.Failure]},
        },
    }
