"""The submitter's logging in a worker: levels, formats, filters, and where records go.

What went to a standard stream goes to the call's, and what went to a file is appended to it. A handler of another
kind, or a file that the node lacks, becomes one for the call's stderr.
"""

import contextlib
import os
import sys
import warnings
from typing import Any

from rota.inside import paths

_added: list[tuple[Any, Any]] = []  # the handlers made here, each with its logger


def read(logging: Any) -> dict[str, Any]:
    loggers = {}
    for name, logger in [("", logging.root), *list(logging.root.manager.loggerDict.items())]:
        if isinstance(logger, logging.Logger):
            handlers = [h for h in (_describe(logging, h) for h in logger.handlers) if h]
            if logger.level or handlers or logger.filters or logger.disabled or not logger.propagate:
                own = logger.level, logger.propagate, logger.disabled, list(logger.filters)
                loggers[name] = *own, None if _is_a_librarys(name) else handlers
    return {
        "loggers": loggers,
        "disabled": logging.root.manager.disable,
        "levels": dict(logging._levelToName),
        "captures": logging._warnings_showwarning is not None,
    }


def _is_a_librarys(name: str) -> bool:
    """Its import adds its handlers again."""
    path = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None) or ""
    return name != "__main__" and ("site-packages" in path or "dist-packages" in path)


def _describe(logging: Any, handler: Any) -> tuple[Any, ...] | None:
    where = _destination(logging, handler)
    if where == ("null", None):
        return where, 0, None, []
    return (where, handler.level, handler.formatter, list(handler.filters)) if where else None


def _destination(logging: Any, handler: Any) -> tuple[str, str | None] | None:
    if isinstance(handler, logging.FileHandler):
        return None if handler.baseFilename == os.devnull else (handler.baseFilename, handler.encoding)
    if isinstance(handler, logging.NullHandler):
        return "null", None
    if not isinstance(handler, logging.StreamHandler) or handler.stream in (sys.stderr, sys.__stderr__):
        return "stderr", None
    return ("stdout", None) if handler.stream in (sys.stdout, sys.__stdout__) else None


def apply(logging: Any, given: dict[str, Any]) -> None:
    while _added:
        logger, handler = _added.pop()
        logger.removeHandler(handler)
        handler.close()
    for level, name in given["levels"].items():
        logging.addLevelName(level, name)
    for name, (level, propagates, disabled, filters, handlers) in given["loggers"].items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate, logger.disabled, logger.filters = propagates, disabled, filters
        for where, own_level, formatter, own_filters in handlers or ():
            handler = _make_handler(logging, *where)
            handler.level, handler.formatter, handler.filters = own_level, formatter, own_filters
            logger.addHandler(handler)
            _added.append((logger, handler))
    logging.disable(given["disabled"])
    logging.captureWarnings(given["captures"])
    drop_doubles()


def _make_handler(logging: Any, where: str, encoding: str | None) -> Any:
    if where == "null":
        return logging.NullHandler()
    if os.path.isabs(where) and paths.is_away():  # copies of one log could not be merged
        text = (
            f"calls on nodes that lack the directory log to `rota logs`, and not to {os.path.basename(where)}"
        )
        warnings.showwarning(text, RuntimeWarning, "rota", 0)
    elif os.path.isabs(where):
        with contextlib.suppress(OSError):
            return logging.FileHandler(where, encoding=encoding)
    return logging.StreamHandler(sys.stdout if where == "stdout" else sys.stderr)


def drop_doubles() -> None:
    """One of the user's modules may add on import the handler that it added in the submitter."""
    for logger, handler in list(_added):
        logging, ours = sys.modules["logging"], [added for _, added in _added]
        others = [_destination(logging, other) for other in logger.handlers if other not in ours]
        if _destination(logging, handler) in others:
            _added.remove((logger, handler))
            logger.removeHandler(handler)
            handler.close()
