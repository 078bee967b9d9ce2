import sys
from functools import cache

import pytest

from support import released

SMALL_STORE = """
import sys, hookctl
hooks = hookctl.Hookctl()
hooks.endpoints.create(sys.argv[1], name="e", allow_network="private")
hooks.emit_many([{"type": "a.b"}] * 3)
print(hooks.tokens.create(all_accounts=True).token)
"""


@pytest.fixture(scope="session")
def get_release_environment(tmp_path_factory, require_dependency):
    @cache
    def unpack_release(store_format):
        environment = released.unpack_release(tmp_path_factory.mktemp("released"), store_format)
        return require_dependency(environment, "git, and this repository's history")

    return unpack_release


@pytest.fixture(params=released.COMMITS, ids="format{}".format)
def store_format(request):
    """Each released format, unless the test parametrizes `store_format` itself."""
    return request.param


@pytest.fixture
def spawn_release(get_release_environment, store_format, spawn):
    """Start Python with `args`, on the code of the release that wrote `store_format`."""

    def spawn_python(*args, store_format=store_format, env=None, **options):
        environment = get_release_environment(store_format) | (env or {})
        return spawn(*args, program=[sys.executable], env=environment, **options)

    return spawn_python


@pytest.fixture
def small_store_token(db, spawn_release, receiver):
    """Create a store in `store_format` with one endpoint and three pending deliveries, and return an API token."""
    return spawn_release("-c", SMALL_STORE, receiver.url).wait_for_exit().out.strip()
