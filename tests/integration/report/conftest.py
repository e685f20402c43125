import pytest

from tests.support.pages import chromium


@pytest.fixture(scope="module")
def browser():
    """Not for the session, because Playwright keeps an event loop running, beside which no other can start."""
    with chromium() as browser:
        yield browser
