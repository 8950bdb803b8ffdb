"""What stays on its machine whatever the ignore rules say: secrets, and what tools can make again."""

import contextlib
import os
import re
import stat

VERSION_CONTROL = frozenset({".git", ".hg", ".svn"})
CACHES = frozenset(
    {
        "__pycache__",
        ".hypothesis",
        ".import_linter_cache",
        ".ipynb_checkpoints",
        ".mypy_cache",
        ".nox",
        ".pytest_cache",
        ".Rproj.user",
        ".ruff_cache",
        ".tox",
    }
)
PREVIEW_LEDGER = ".rota-previews.part"  # named like a staged file, which no snapshot takes
NEVER_SEARCHED = CACHES | VERSION_CONTROL | {PREVIEW_LEDGER}
# The endings of what --snapshot freezes even if it is large, or changes while an earlier job runs.
CODE = (
    *(".py", ".ipynb", ".r", ".rmd", ".jl", ".m", ".pl", ".sh", ".bash", ".smk", ".nf"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", "makefile", "snakefile"),
)
# Programs expect to find these, and only write there. An empty stand-in for any other would pass for empty data.
RESULT_DIRECTORY = re.compile(
    r"(.*[_-])?(checkpoints?|ckpts?|fig(ure)?s|logs?|out(put)?s?|plots|reports|results?|runs|te?mp)",
    re.IGNORECASE,
)
# Of an environment, a cache, or a ROTA_HOME, which holds secrets and changes while it is read.
_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "rota.db")
_SECRET_NAME = re.compile(
    r"""
      \.(aws|azure|docker|globus|gnupg|kaggle|kube|oci|password-store|secrets?|ssh)
    | \.(boto|envrc|git-credentials|htpasswd|httr-oauth|my\.cnf|npmrc|pgpass|pypirc|renviron|s3cfg|vault-token)
    | [._]netrc | \.\w+_history | \.env(\.(?!example$|sample$|template$)[\w.-]+)?
    | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | (x509up|bt)_u\d+ | krb5cc_\w+ | kubeconfig | rclone\.conf
    | (credentials|kaggle|secrets?|client_secret.*)\.(json|toml|ya?ml)
    | .*\.(jks|kdbx|keytab|p12|pfx|ppk)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_MAY_HOLD_A_KEY = re.compile(r"\.?[^.]*|.*\.(asc|bak|json|key|old|p8|pem|priv)|id_.*", re.IGNORECASE)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_LARGEST_KEY_BYTES = 32 << 10


def is_installed(directory: str) -> bool:
    return os.path.basename(directory) == "node_modules" or any(
        os.path.lexists(os.path.join(directory, mark)) for mark in _MARKS
    )


def has_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(name))


def is_secret(path: str, status: os.stat_result, home: str) -> bool:
    """Programs keep their tokens in hidden files of the home directory, under more names than a list has."""
    directory, name = os.path.split(path)
    if has_secret_name(name) or (directory == home and name.startswith(".")):
        return True
    is_small_file = stat.S_ISREG(status.st_mode) and 0 < status.st_size <= _LARGEST_KEY_BYTES
    if is_small_file and _MAY_HOLD_A_KEY.fullmatch(name):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return bool(_PRIVATE_KEY.search(file.read()))
    return False


def database_of(path: str) -> str:
    """SQLite has a log and an index beside a database while that is open in WAL mode."""
    return path.removesuffix("-wal").removesuffix("-shm")


def is_open_database(path: str) -> bool:
    """Or its log or index. Told by names, since a process that closes one of these files loses its locks on it."""
    return all(os.path.lexists(database_of(path) + suffix) for suffix in ("-shm", "-wal", ""))


def is_database_index(path: str) -> bool:
    """No copy of one is of any use."""
    return path.endswith("-shm") and is_open_database(path)


def own_home() -> str:
    return os.path.realpath(os.path.expanduser("~"))
