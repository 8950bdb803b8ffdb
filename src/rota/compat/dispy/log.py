"""`dispy.logger`: a standard logger that also carries the levels' names, and writes to stderr by itself."""

import logging


class Logger(logging.Logger):
    DEBUG = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR
    WARN = logging.WARNING
    CRITICAL = logging.CRITICAL
    FATAL = logging.CRITICAL

    def __init__(self, name: str) -> None:
        super().__init__(name, logging.INFO)
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s - %(message)s", "%Y-%m-%d %H:%M:%S"))
        self.addHandler(handler)

    def isEnabledFor(self, level: int) -> bool:
        # The base class caches its answer, and clears that cache only for loggers in the global tree.
        return level >= self.level and level > self.manager.disable


logger = Logger("dispy")
