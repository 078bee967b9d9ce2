from contextlib import ExitStack

import pytest

from support.simulation import Simulation


@pytest.fixture
def create_simulation():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(Simulation(*arguments))


@pytest.fixture
def simulation(create_simulation):
    return create_simulation()
