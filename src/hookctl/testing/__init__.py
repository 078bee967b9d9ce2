"""The pytest plugin. Every run of pytest loads it, so it imports the rest only when a test asks for the fixture."""

from collections.abc import Iterator

import pytest

lazy from hookctl.testing import recorder, temporary_store
lazy from hookctl.testing.recorder import RecordedEvent, Webhooks

__all__ = ["RecordedEvent", "Webhooks", "webhooks"]


@pytest.fixture
def webhooks(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Webhooks]:
    """Redirect every `Hookctl` to a temporary store. `events` returns the emitted events, and `deliver` sends them."""
    with (
        temporary_store.redirect_clients(tmp_path_factory.mktemp("webhooks") / "hookctl.db") as db,
        recorder.record_events(db) as webhooks,
    ):
        yield webhooks


@pytest.fixture(autouse=True)
def _set_up_webhooks_first(request: pytest.FixtureRequest) -> None:
    """Set up `webhooks` first. Otherwise a fixture that precedes it would write to the real store."""
    if "webhooks" not in request.fixturenames:
        return
    # Do not reorder a project's own fixture or parameter of that name, unless it extends this fixture.
    for definition in request.node._fixtureinfo.name2fixturedefs.get("webhooks", ())[-1:]:
        if definition.func.__module__ == __name__ or "webhooks" in definition.argnames:
            request.getfixturevalue("webhooks")


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    return getattr(recorder, name)
