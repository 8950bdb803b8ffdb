"""The comparisons are a long search, so all are slow but a few that are marked `quick`."""

from pathlib import Path

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: a comparison that `make test` runs")


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)
