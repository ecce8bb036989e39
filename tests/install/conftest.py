import pytest


@pytest.fixture(scope="module", autouse=True)
def _only_when_full(request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
