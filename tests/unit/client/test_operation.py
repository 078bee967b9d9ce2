"""The roles, redaction and audit actions that the client's operations declare."""

import inspect
import typing
from annotationlib import Format

import msgspec
import pytest

import hookctl
from hookctl import Forbidden, Hookctl, InvalidInput
from hookctl.client.context import ClientContext
from hookctl.client.operation import deny_by_default, get_spec, is_retry_safe, operation
from hookctl.core.endpoints.settings import SETTINGS
from hookctl.core.roles import APPLICATION, CUSTOMER, OPERATOR, VIEWER, Actor, Role
from hookctl.receiver.probe import Check
from support.client_members import list_public_members
from support.roles import (
    MEMBERS_BY_MIN_ROLE,
    SETTINGS_BY_MIN_ROLE,
    catch_forbidden,
    create_role_client,
    get_allowed_names,
)


def get_return_type(function):
    return inspect.signature(function, annotation_format=Format.FORWARDREF).return_annotation


def create_context(role):
    return ClientContext(None, Actor(role), None)


def find_record_types(annotation):
    annotation = Check if getattr(annotation, "__forward_arg__", None) == "Check" else annotation  # a lazy import
    if inspect.isclass(annotation) and issubclass(annotation, msgspec.Struct):
        return {annotation}.union(*(find_record_types(field.type) for field in msgspec.structs.fields(annotation)))
    return set().union(*map(find_record_types, typing.get_args(annotation)))


def test_role_table_lists_every_member_once():
    assert sorted(name for name, _, _ in list_public_members()) == sorted(
        " ".join(MEMBERS_BY_MIN_ROLE.values()).split()
    )


@pytest.mark.parametrize("role", Role)
def test_role_can_access_only_its_declared_members(role):
    def is_allowed(name, owner_class, function):
        # Construct the resource directly, so that the role check of the parent property cannot hide a missing one.
        owner = create_role_client(Hookctl(), role) if owner_class is Hookctl else owner_class(create_context(role))
        try:
            member = getattr(owner, name.rpartition(".")[2])
            if callable(member):
                member(no_such_argument=0)  # the role check runs first; then the invalid argument prevents side effects
        except Forbidden:
            return False
        except TypeError, InvalidInput:
            pass
        return True

    assert {member[0] for member in list_public_members() if is_allowed(*member)} == get_allowed_names(
        role, MEMBERS_BY_MIN_ROLE
    )


def test_undeclared_member_is_restricted_to_operator():
    @deny_by_default
    class UndeclaredResource:
        def __init__(self, context):
            self._context = context

        def get_status(self):
            return "done"

        @property
        def value(self):
            return "read"

    assert (
        UndeclaredResource(create_context(OPERATOR)).get_status(),
        UndeclaredResource(create_context(OPERATOR)).value,
    ) == ("done", "read")
    for role in (APPLICATION, CUSTOMER, VIEWER):
        resource = UndeclaredResource(create_context(role))
        assert (
            catch_forbidden(resource.get_status) == catch_forbidden(getattr, resource, "value") == ("forbidden", None)
        )


def test_every_record_returned_to_a_restricted_role_declares_its_own_redaction():
    methods = [
        function
        for name, _, function in list_public_members()
        if name in get_allowed_names(CUSTOMER, MEMBERS_BY_MIN_ROLE)
    ]
    record_types = set().union(*(find_record_types(get_return_type(method)) for method in methods))

    assert record_types >= {hookctl.Endpoint, hookctl.AttemptRecord, hookctl.EventType}
    assert [record_type for record_type in record_types if "redact_fields" not in vars(record_type)] == []


def test_record_without_redaction_is_not_returned_to_a_restricted_role():
    class NewRecord(msgspec.Struct):
        path: str

    class Resource:
        def __init__(self, role):
            self._context = create_context(role)

        @operation(roles=(VIEWER,))
        def get_record(self):
            return NewRecord("/etc/key.pem")

    assert Resource(OPERATOR).get_record() == NewRecord("/etc/key.pem")
    with pytest.raises(AttributeError, match="redact_fields"):
        Resource(VIEWER).get_record()


def test_customer_writes_have_an_audit_action_and_reads_have_none():
    audited_names = {
        name
        for name, _, function in list_public_members()
        if name != "generate_key" and get_spec(function).audit is not None
    }
    write_names = (
        get_allowed_names(CUSTOMER, MEMBERS_BY_MIN_ROLE)
        - get_allowed_names(VIEWER, MEMBERS_BY_MIN_ROLE)
        - {"atomic", "endpoints.get_revision"}
    )

    assert audited_names & get_allowed_names(CUSTOMER, MEMBERS_BY_MIN_ROLE) == write_names


def test_replay_is_retry_safe_only_with_ids():
    replay = Hookctl().deliveries.replay

    assert (is_retry_safe(replay, has_ids=True), is_retry_safe(replay, has_ids=False)) == (True, False)


def test_every_returned_record_type_is_exported():
    record_types = set().union(
        *(find_record_types(get_return_type(function)) for _, _, function in list_public_members())
    )

    assert record_types >= {hookctl.Endpoint, hookctl.AttemptRecord, Check}
    assert [record for record in record_types if getattr(hookctl, record.__name__, None) is not record] == []
    assert all(hasattr(hookctl, name) for name in hookctl.__all__)


@pytest.mark.parametrize("role", Role)
def test_setting_roles_match_role_table(role):
    assert {name for name, setting in SETTINGS.items() if Actor(role).has_role(setting.roles)} == get_allowed_names(
        role, SETTINGS_BY_MIN_ROLE
    )
