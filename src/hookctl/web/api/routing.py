"""Routes built from typed handlers. The same types decode the request and describe it in the OpenAPI document.

Arguments are injected by parameter name: `hooks` (the client, restricted to the token's role), path parameters, `query`
and `headers` (both structs), `body` and `caller`. A synchronous handler runs on a thread: see `web/threads.py`.
"""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, get_args, get_origin

import msgspec
from starlette.datastructures import QueryParams
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from hookctl.client.hookctl import Hookctl
from hookctl.client.operation import is_retry_safe
from hookctl.core.errors import ErrorLocation, InvalidInput
from hookctl.core.events import payload
from hookctl.core.roles import Role
from hookctl.web.api.auth import Caller

_MAX_ERROR_LENGTH = 500
_EMPTY_BODIES = (b"", b"{}", b"null", b'""')  # what HTTP clients send for an absent body

# msgspec reports the location of a validation error only in its message.
_FIELD_ERROR_PATTERN = re.compile(
    r"(?P<reason>Object [a-z ]+ field `(?P<field>.*?)`)(?: - at `\$\[(?P<index>\d+)\]`)?", re.DOTALL
)
_LOCATED_ERROR_PATTERN = re.compile(
    r"(?P<reason>.*?)(?: - at `\$(?:\[(?P<index>\d+)\])?(?:\.(?P<field>[\w-]+))?[^`]*`)?", re.DOTALL
)


class Query(msgspec.Struct, kw_only=True):
    """Base class of query parameters. Unknown ones are rejected, since ignoring a filter would widen the result."""


class StatusResult[T](msgspec.Struct):
    """A result with its HTTP status, for a handler that has more than one success status."""

    value: T
    status: int


class _JsonResponse(Response):
    """Sets the attributes directly, because Starlette's constructor costs as much as parsing the request."""

    background = None

    def __init__(self, value: object, status: int) -> None:
        self.status_code = status
        self.body = msgspec.json.encode(value)
        self.raw_headers = [(b"content-length", b"%d" % len(self.body)), (b"content-type", b"application/json")]


class Operation(Route):
    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., Any],
        *statuses: int,
        public: bool = False,
        calls: Callable[..., Any] | None = None,
        max_body_bytes: int = 1024 * 1024,
        roles: Collection[Role] = (),
        verifies_token: bool = False,
        check_body: Callable[[bytes], None] | None = None,
        documented_types: tuple[Any, Any] | None = None,
    ) -> None:
        """Route `method` and `path` to `handler`. `statuses` are its success statuses, with the default first.

        `roles` rejects any other caller before a potentially large body is read.
        `verifies_token` means that `caller` may be cached, and the handler looks up its token before any effect.
        `check_body` can reject the body before it is decoded.
        `calls` is the client operation that the handler runs. It selects the thread pool, and reads may omit it.
        `documented_types` overrides the request and response types in the OpenAPI document with narrower ones.
        """
        super().__init__(path, handler, methods=[method], name=handler.__name__)
        self.methods = {method}  # without the HEAD that Starlette adds
        self.method = method
        self.handler = handler
        self.statuses = statuses or (200,)
        self.public = public
        self._check_body = check_body
        self.roles = roles
        self.verifies_token = verifies_token
        signature = inspect.signature(handler)
        self.parameter_types = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        self.is_body_required = (
            "body" in self.parameter_types and signature.parameters["body"].default is signature.empty
        )
        response_type = signature.return_annotation
        response_type = get_args(response_type)[0] if get_origin(response_type) is StatusResult else response_type
        self.request_type: Any = documented_types[0] if documented_types else self.parameter_types.get("body")
        self.response_type: Any = documented_types[1] if documented_types else response_type
        self._query_names = _get_field_names(self.parameter_types.get("query", Query))
        self._header_names = {
            name.lower().encode(): name for name in _get_field_names(self.parameter_types.get("headers", Query))
        }
        self.is_async = inspect.iscoroutinefunction(handler)
        self.is_slow = calls is not None and not is_retry_safe(calls, has_ids="{id}" in path)
        self.max_body_bytes = max_body_bytes
        self._decode_body = msgspec.json.Decoder(self.parameter_types.get("body", Any)).decode

    def encode_result(self, result: object) -> Response:
        value, status = (
            (result.value, result.status) if isinstance(result, StatusResult) else (result, self.statuses[0])
        )
        return Response(None, status) if value is None else _JsonResponse(value, status)

    def call_handler(self, scope: Scope, body: bytes, caller: Caller | None, hooks: Hookctl | None) -> Any:
        """Decode the handler's arguments, and return its result or coroutine. Raise `InvalidInput` for a bad one."""
        parameter_types = self.parameter_types
        arguments = dict(scope.get("path_params", ()))
        query = self._parse_query(scope["query_string"]) if scope["query_string"] else {}
        if "body" not in parameter_types and self.method != "GET" and body.strip() not in _EMPTY_BODIES:
            raise InvalidInput("this route takes no body")  # an ignored `dry_run` would apply the change
        try:
            if "hooks" in parameter_types:
                arguments["hooks"] = hooks
            if "caller" in parameter_types:
                arguments["caller"] = caller
            if "query" in parameter_types:
                arguments["query"] = msgspec.convert(query, parameter_types["query"], strict=False)
            if "headers" in parameter_types:
                header_values = {
                    self._header_names[name]: value.decode("latin-1")
                    for name, value in reversed(scope["headers"])  # the first of a repeated header wins
                    if name in self._header_names
                }
                arguments["headers"] = msgspec.convert(header_values, parameter_types["headers"], strict=False)
            if self._check_body:
                self._check_body(body)
            if "body" in parameter_types and (body or self.is_body_required):
                arguments["body"] = self._decode_body(body)
        except msgspec.ValidationError as error:
            raise _convert_validation_error(error) from None
        except msgspec.DecodeError as error:
            raise InvalidInput(
                f"the body is not valid JSON: {payload.describe_json_error(error)}", code="not_json"
            ) from None
        except UnicodeError, RecursionError:
            raise InvalidInput("the body is not UTF-8, or is nested too deep", code="not_json") from None
        return self.handler(**arguments)

    def _parse_query(self, text: bytes) -> dict[str, str]:
        query: dict[str, str] = {}
        for name, value in QueryParams(text).multi_items():
            if name not in self._query_names:
                hint = f"use {', '.join(self._query_names)}" if self._query_names else "this route takes none"
                raise InvalidInput(f"there is no query parameter {name!r}", hint, field=name)
            if name in query:
                raise InvalidInput(f"the query parameter {name!r} is given more than once", field=name)
            query[name] = value
        return query


def _get_field_names(struct_type: type[msgspec.Struct]) -> list[str]:
    return [field.encode_name for field in msgspec.structs.fields(struct_type)]


def _convert_validation_error(error: msgspec.ValidationError) -> InvalidInput:
    if len(str(error)) > _MAX_ERROR_LENGTH:
        return InvalidInput("the request has an unknown field or choice, which is too long to quote")
    field_match = _FIELD_ERROR_PATTERN.fullmatch(str(error))
    match = field_match or _LOCATED_ERROR_PATTERN.fullmatch(str(error))
    assert match
    field = match["field"]
    message = f"{field}: {match['reason']}" if field and not field_match else match["reason"]
    input_error = InvalidInput(message, field=field)
    return input_error.with_location(ErrorLocation("index", int(match["index"]))) if match["index"] else input_error
