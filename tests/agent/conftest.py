import pytest

from sandyard.testing._owners import state_in


@pytest.fixture(autouse=True)
def own_state(tmp_path_factory):
    """A thread's sandbox outlives its agent, and must not outlive the test."""
    with state_in(tmp_path_factory.mktemp("state")) as folder:
        yield folder
