"""The release, and the version of the messages and runner files that it exchanges."""

VERSION = "0.1.0"
PROTOCOL = 2
