"""Type naming and schema lookup in `types import`."""

import io
import json

import pytest

pytestmark = pytest.mark.sqlite_only


def build_webhook(properties):
    return {"post": {"requestBody": {"content": {"application/json": {"schema": {"properties": properties}}}}}}


def encode_document(webhooks, **components):
    return json.dumps({"openapi": "3.2.0", "webhooks": webhooks, "components": components}).encode()


@pytest.mark.parametrize(
    ("key", "properties", "expected_name"),
    [
        ("invoice_created", {"webhook_type": {"const": "invoice.created"}, "invoice": {}}, "invoice.created"),
        ("newInvoice", {"eventName": {"enum": ["INVOICE_CREATED"]}}, "INVOICE_CREATED"),
        ("newInvoice", {"type": {"const": "invoice.created"}, "total": {}}, "invoice.created"),
        ("newInvoice", {"type": {"const": "invoice_created"}, "data": {}}, "invoice_created"),
        ("InvoiceCreatedWebhook", {"kind": {"const": "invoice:created"}}, "invoice:created"),
        ("invoice_created", {"event": {"enum": ["invoice.paid", "invoice.created"]}}, "invoice.created"),
        ("invoice_created", {"event": {"type": "string", "example": "invoice.created"}}, "invoice.created"),
        ("newInvoice", {"type": {"const": "event"}, "topic": {"const": "invoices/create"}}, "invoices/create"),
        ("invoice.created", {"event_type": {"const": "invoice"}}, "invoice.created"),
        ("invoice.created", {"type": {"const": "notification"}, "data": {}}, "invoice.created"),
        ("file_uploaded", {"type": {"const": "pdf"}}, "file_uploaded"),
        ("issues-opened", {"action": {"enum": ["opened"]}, "version": {"const": "v1.0"}}, "issues-opened"),
        ("/invoice.created", {}, "invoice.created"),
        ("/webhooks/{tenant}/invoice/created/?v=1", {}, "invoice.created"),
        ("{$request.body#/url}/invoice-created", {}, "invoice-created"),
        ("orders/create", {}, "orders/create"),
    ],
)
def test_type_is_named_by_payload_or_key(hooks, key, properties, expected_name):
    hooks.types.import_(io.BytesIO(encode_document({key: build_webhook(properties)})))

    assert hooks.types.names() == [expected_name]


def test_webhooks_that_share_a_constant_are_named_by_key(hooks):
    webhook = build_webhook({"webhook_type": {"const": "BILLING"}})
    hooks.types.import_(io.BytesIO(encode_document({"/paid": webhook, "/voided": webhook})))

    assert hooks.types.names() == ["paid", "voided"]


@pytest.mark.parametrize("is_keyed_by_media_type", [True, False])
def test_media_type_reference_is_imported(hooks, is_keyed_by_media_type):
    reference = {"$ref": "#/components/mediaTypes/Invoice"}
    content = {"application/json": reference} if is_keyed_by_media_type else reference
    media_type = {"schema": {"required": ["total"]}, "examples": {"small": {"dataValue": {"total": 1}}}}
    document = encode_document(
        {"a": {"post": {"requestBody": {"content": content}}}}, mediaTypes={"Invoice": media_type}
    )

    [change] = hooks.types.import_(io.BytesIO(document))

    assert change.warnings == []
    assert hooks.types.example("a") == b'{"total":1}'
    assert "data.total is required" in hooks.emit("a", {}).warnings[0]


def test_openapi_3_2_operations_and_serialized_examples_are_imported(hooks):
    media_type = {"schema": {"type": "array"}, "examples": {"small": {"serializedValue": "[1]"}}}
    operation = {"requestBody": {"content": {"application/json": media_type}}}
    document = encode_document({"a": {"query": operation}, "b": {"additionalOperations": {"NOTIFY": operation}}})

    hooks.types.import_(io.BytesIO(document))

    assert hooks.types.example("a") == hooks.types.example("b") == b"[1]"


def test_import_reports_a_missing_schema(db, cli):
    document = encode_document({"ping": {"post": {}}})

    assert "ping: no schema was found" in cli("types", "import", "-", input=document.decode()).stderr
