"""Generate the OpenAPI document from the handlers' types and docstrings."""

import inspect
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

import msgspec

from hookctl.core.version import __version__
from hookctl.web import problems
from hookctl.web.api.routing import Operation, Query


def build_document(operations: Iterable[Operation]) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    paths: dict[str, Any] = {}
    for operation in operations:
        paths.setdefault(operation.path_format, {})[operation.method.lower()] = _describe_operation(operation, schemas)
    for schema in schemas.values():
        for field in schema.get("properties", {}).values():
            field.pop("default", None)  # client generators treat a field with a default as required
            _allow_additional_properties(field)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "hookctl",
            "summary": "Emit events, and manage endpoints and deliveries.",
            "version": __version__,
        },
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _allow_additional_properties(schema: dict[str, Any]) -> None:
    """Set `additionalProperties`, since client generators treat an object without it as having no properties."""
    if "object" in schema.get("type", ()):  # `type` is a string or a list of strings
        schema.setdefault("additionalProperties", True)
    for alternative in schema.get("anyOf", ()):
        _allow_additional_properties(alternative)


def _describe_operation(operation: Operation, schemas: dict[str, Any]) -> dict[str, Any]:
    def describe_content(value_type: Any, media_type: str = "application/json") -> dict[str, Any]:
        [schema], named_schemas = msgspec.json.schema_components(
            [value_type], ref_template="#/components/schemas/{name}"
        )
        schemas.update(named_schemas)
        return {"content": {media_type: {"schema": schema}}}

    parameter_types = operation.parameter_types
    error_statuses = (400, 503) if operation.public else (400, 401, 403, 404, 409, 413, 429, 503)
    responses = dict.fromkeys(
        operation.statuses, describe_content(operation.response_type) if operation.response_type else {}
    )
    responses |= dict.fromkeys(error_statuses, describe_content(problems.Problem, problems.MEDIA_TYPE))
    operation_object: dict[str, Any] = {
        "operationId": operation.name,
        "summary": operation.name.replace("_", " ").title(),
        "description": inspect.getdoc(operation.handler),
        "security": [] if operation.public else [{"token": []}],
        "parameters": [
            *(
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in operation.param_convertors
            ),
            *_describe_parameters(parameter_types.get("query", Query), "query"),
            *_describe_parameters(parameter_types.get("headers", Query), "header"),
        ],
        "responses": {
            str(status): {"description": HTTPStatus(status).phrase, **content} for status, content in responses.items()
        },
    }
    if "body" in parameter_types:
        operation_object["requestBody"] = {
            "required": operation.is_body_required,
            **describe_content(operation.request_type),
        }
    return operation_object


def _describe_parameters(value_type: type[msgspec.Struct], location: str) -> list[dict[str, Any]]:
    struct_schema = msgspec.json.schema_components([value_type])[1][value_type.__name__]
    return [
        {"name": name, "in": location, "required": name in struct_schema["required"], "schema": schema}
        for name, schema in struct_schema["properties"].items()
    ]
