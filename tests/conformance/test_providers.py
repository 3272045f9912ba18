"""Both suites, on every provider."""

import pytest

from sandyard.testing import ConformanceSuite, LangChainSuite

# Even a test that starts no sandbox counts for each provider.
pytestmark = pytest.mark.usefixtures("provider_fields")


class TestConformance(ConformanceSuite):
    pass


class TestLangChain(LangChainSuite):
    pass
