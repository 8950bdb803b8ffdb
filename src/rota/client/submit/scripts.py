"""Taking a copy of a script, and deciding what runs it."""

import codecs
import hashlib
import os
import sys

from rota.errors import UsageError
from rota.model.input_limits import MAX_SCRIPT_BYTES
from rota.model.jobs.task_spec import Script

_PEP_723 = b"# /// script"
_BY_SUFFIX = {".r": "Rscript", ".jl": "julia", ".pl": "perl"}


def read_script(path: str) -> tuple[Script, bytes]:
    """The script in this file, or on standard input for `-`."""
    from rota.client.sweeps.sweep_files import read_bytes

    if path != "-" and not os.path.exists(path):
        raise UsageError(f"there is no script {path}", f"to run a command, put -- before it: -- {path} ...")
    return of_data(read_bytes(path, MAX_SCRIPT_BYTES), path)


def of_data(data: bytes, path: str) -> tuple[Script, bytes]:
    interpreter: tuple[str, ...] = ()
    if not data.startswith(b"\x7fELF"):
        data = _as_linux_text(data, path)
        interpreter = _interpreter(data, path)
        if "uv run" in " ".join(interpreter) and _PEP_723 in data:  # the node builds what uv would
            interpreter = ("python",)
    source = None if path == "-" else os.path.abspath(path)
    return Script(hashlib.sha256(data).hexdigest(), source, interpreter), data


def declared_packages(script: Script, data: bytes) -> tuple[list[str], str | None] | None:
    """The dependencies and the Python version in the script's PEP 723 block."""
    if not script.is_python or _PEP_723 not in data:
        return None
    from rota.client.submit import inline_metadata

    return inline_metadata.read(data, script.path or "the script")


def _as_linux_text(data: bytes, path: str) -> bytes:
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\n" not in data and b"\0" not in data:
        data = data.replace(b"\r", b"\n")
    first_line = data.partition(b"\n")[0]
    if not data.strip():
        raise UsageError("there is no script on standard input" if path == "-" else f"{path} is empty")
    if b"\0" in first_line:
        raise UsageError(f"{path} is neither a script nor a Linux program", "save a script as UTF-8 text")
    return data.replace(b"\r\n", b"\n") if first_line.endswith(b"\r") else data


def _interpreter(data: bytes, path: str) -> tuple[str, ...]:
    """As the kernel reads a #! line: a program, and the rest as one argument."""
    if data.startswith(b"#!") and (words := data[2:].partition(b"\n")[0].strip().split(None, 1)):
        return tuple(word.decode(errors="replace") for word in words)
    if (suffix := os.path.splitext(path)[1].lower()) == ".py":
        return (_python(),)
    import shutil

    return (_BY_SUFFIX.get(suffix) or ("bash" if shutil.which("bash") else "sh"),)


def _python() -> str:
    """That of the activated environment, which rota itself need not be installed in."""
    import shutil

    is_in_conda = os.environ.get("CONDA_DEFAULT_ENV", "base") != "base"
    prefix = os.environ.get("VIRTUAL_ENV") or (is_in_conda and os.environ.get("CONDA_PREFIX"))
    return (prefix and shutil.which(f"{prefix}/bin/python")) or sys.executable
