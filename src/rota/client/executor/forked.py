"""An Executor whose setup runs once on each node, and each of whose calls is a fork of that process.

That is how dispy works, and `rota.dispy` is built on it. No snapshot is sent: the job has a directory of its own on
each node, which holds its files and is the working directory. The setup starts as soon as a node may be used.
"""

from typing import Any

from rota.client.executor.executor import Executor
from rota.client.executor.futures import Future
from rota.client.executor.node_control import NodeRef
from rota.wire import calls


class ForkedExecutor(Executor):
    _forks = True

    def pause(self, node: NodeRef) -> None:
        """Start no more calls on a node until the next `use`, but keep its setup process."""
        self._nodes.change(node, paused=True)

    def interrupt(self, future: Future[Any]) -> None:
        """Cancel a call. One that runs gets SIGINT, and if it returns within six seconds, that is its result."""
        if future._session and not future.done():
            self._session.send(calls.Cancel([(future._position, future._position + 1)], kill=True))
