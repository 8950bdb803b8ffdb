"""The release, the version of the messages and runner files that it exchanges, and its Python's.

Each release also speaks the protocol of the one before, so that an upgrade kills no task. That needs no second code
path, because messages grow only by fields with defaults, and what is new is used only for jobs that ask for it.
"""

import sys

VERSION = "0.2.0"
PROTOCOL = 7
PREVIOUS_VERSION, PREVIOUS_PROTOCOL = "0.1.0", 6
UNSTATED_PROTOCOL = 6  # of a peer or a file that does not name its newest
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def understands(oldest: int, newest: int) -> bool:
    """Whether this release has a protocol in common with a peer that speaks these."""
    return oldest <= PROTOCOL and newest >= PREVIOUS_PROTOCOL


def describe(protocol: int) -> str:
    releases = {PROTOCOL: VERSION, PREVIOUS_PROTOCOL: PREVIOUS_VERSION}
    if protocol in releases:
        return f"rota {releases[protocol]} (protocol {protocol})"
    side = f"newer than {VERSION}" if protocol > PROTOCOL else f"older than {PREVIOUS_VERSION}"
    return f"a rota {side} (protocol {protocol})"
