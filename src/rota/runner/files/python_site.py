"""Having a command that is Python note how it opens the files of its copy, as a worker does.

It finds a `sitecustomize` first on its PYTHONPATH. That starts `inside/opens.py`, takes itself off the path again and
gives way to the real one, all before the program's first line. Other commands do not get the variable, because
a script or a Makefile may do something else if it is set.
"""

import os
import re
from pathlib import Path

from rota.inside import opens
from rota.runner.slot_directory import Directory

_PYTHON = re.compile(r"python[\d.]*|.+\.py")
_WRAPPERS = ("env", "nice", "nohup", "stdbuf", "taskset", "time", "timeout", "uv")
_RECORDER = Path(opens.__file__).read_text()
_START = """\
import os, sys

here = os.path.dirname(__file__)
if sys.version_info >= (3, 8):
    import rota_opens

    rota_opens.Recorder(os.path.join(os.path.dirname(here), {log!r})).start()
sys.path.remove(here)
rest = [path for path in os.environ.pop("PYTHONPATH").split(os.pathsep) if os.path.normpath(path) != here]
if rest:
    os.environ["PYTHONPATH"] = os.pathsep.join(rest)
own = sys.modules.pop("sitecustomize")
import sitecustomize  # Python expects the ImportError if there is none
"""


def prepare(spool: Directory, argv: list[str], python_path: str | None) -> dict[str, str]:
    """For the next task. Gives the variables that it needs."""
    spool.opens.unlink(missing_ok=True)
    if not _is_python(argv) or os.pathsep in str(spool.site):
        return {}
    start = spool.site / "sitecustomize.py"
    if not start.exists():
        spool.site.mkdir(exist_ok=True)
        (spool.site / "rota_opens.py").write_text(_RECORDER)
        start.write_text(_START.format(log=spool.opens.name))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(spool.site), python_path]))}


def _is_python(argv: list[str]) -> bool:
    """A #! line may give several words as one."""
    names = [os.path.basename(word) for word in " ".join(argv).split()] or [""]
    candidates = names if names[0] in _WRAPPERS else [os.path.basename(argv[0])]
    return any(map(_PYTHON.fullmatch, candidates))
