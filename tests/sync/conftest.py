import functools

import pytest
from sync_pair import Pair


@pytest.fixture
def make_pair(tmp_path):
    return functools.partial(Pair, tmp_path)


@pytest.fixture
def pair(make_pair):
    return make_pair()
