"""How one rota process starts another."""

import os
import sys

LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


def python_command(module: str, *arguments: str) -> list[str]:
    """Run the module's `main` on this process's own code, whatever the environment and directory hold."""
    from importlib.util import find_spec
    from pathlib import Path

    spec = find_spec("rota")
    assert spec and spec.origin
    # Without sys.path[0], the user's directory, where any file could shadow a module that rota imports.
    path = [entry for entry in sys.path[not sys.flags.safe_path :] if Path(entry).is_absolute()]
    path.append(str(Path(spec.origin).parent.parent))
    code = f"import sys; sys.path += sys.argv.pop(1).split(':'); from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, ":".join(dict.fromkeys(path)), *arguments]


def installed_at() -> int | None:
    """Changes when pip replaces rota's files under this process. None while they are missing."""
    try:
        return os.stat(__file__).st_mtime_ns
    except OSError:
        return None


def bare_environment() -> dict[str, str]:
    """For a process that will become another user: only what it takes to start Python and to find uv."""
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "ROTA_UV") if name in os.environ}
    return kept | {"PATH": os.environ.get("PATH", os.defpath)}


def start_logging() -> None:
    import logging

    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
