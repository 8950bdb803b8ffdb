"""A pytest plugin: a test that fails shows its daemons' logs, and does so without a long wait."""

import faulthandler
import os

import pytest

from support import clusters
from support.processes import daemons

_HAS_FAILED = pytest.StashKey[bool]()
_TERMINAL = pytest.StashKey[int]()  # standard error, from before it is captured


def pytest_configure(config):
    config.stash[_TERMINAL] = os.dup(2)


def pytest_runtest_logstart():
    clusters.logs_of_closed_clusters.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with daemons.interrupting_on_a_crash():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[_HAS_FAILED] = True
        logs = dict(clusters.logs_of_closed_clusters)
        for cluster in clusters.open_clusters:
            logs |= cluster.logs()
        report.sections += [(f"Log of {name}", text) for name, text in logs.items()]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """At a failure both pytest and pytest-timeout cancel their timers, in case a debugger follows."""
    if not item.stash.get(_HAS_FAILED, False):
        return (yield)
    timeout_s = float(item.config.getoption("timeout") or item.config.getini("timeout"))
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=item.config.stash[_TERMINAL])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()
