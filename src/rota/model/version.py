"""The release, the version of the messages and runner files that it exchanges, and its Python's."""

import sys

VERSION = "0.1.0"
PROTOCOL = 6
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
