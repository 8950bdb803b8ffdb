"""The methods with which an Executor chooses its nodes, sends them files, and follows what happens."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rota.client.executor.events import Event
from rota.client.executor.futures import call_back
from rota.client.executor.session import Session
from rota.client.executor.staged_files import Files, StagedFiles, Use
from rota.client.notices import tell
from rota.errors import NotFoundError
from rota.model.input_limits import MAX_CPUS, check_number
from rota.model.jobs.node_setup import ALL_CPUS
from rota.model.options.kinds import FilePath
from rota.model.views import NodeView, NodeWork
from rota.wire import calls

Chooser = Callable[[NodeView], bool | int | Use | None]
NodeRef = str | NodeView


class Nodes:
    """It holds no Executor, so that one that nobody refers to is still closed."""

    def __init__(self, session: Session) -> None:
        connection = session.connection
        self.staged_files = StagedFiles(
            lambda digest, body: connection.put_blob(digest, body, session.job, resuming=True)
        )
        self._session = session
        self.has_own_inputs = False  # some node has arguments or files that the others lack
        self._version = 0
        self._lock = threading.Lock()
        self._known: set[str] = set()
        self._judged: set[str] = set()
        self._unjudged = queue.SimpleQueue[NodeView | None]()

    def name_of(self, node: NodeRef) -> str:
        name = node.name if isinstance(node, NodeView) else str(node)
        if name not in self._known and name not in self._session.events.nodes:
            self._known = {each.name for each in self._session.client.nodes()}
            if name not in self._known:
                raise NotFoundError(f"there is no node {name[:100]!r}", "`rota nodes` lists them")
        return name

    def change(
        self, node: NodeRef, args: Iterable[Any] | None = None, files: Files | None = None, **how: Any
    ) -> None:
        check_number("cpus", how.get("cpus") or 0, -MAX_CPUS, MAX_CPUS)
        name = self.name_of(node)
        pickled = self.staged_files.arguments(args)
        sent = self.staged_files.files(files)
        self.has_own_inputs |= bool(pickled or sent)
        with self._lock:
            self._version = max(self._version + 1, time.time_ns() // 1_000)
            self._session.send(calls.Use(name, self._version, args=pickled, files=sent, **how))
            if how.get("cpus") is not None:
                self._judged.add(name)

    def choose_with(self, choose: Chooser) -> None:
        threading.Thread(
            target=self._judge, args=[choose], name=f"rota-{self._session.job}-choose", daemon=True
        ).start()
        self._session.listen(
            lambda event: self._unjudged.put(event.value) if event.kind == "node_up" else None
        )

    def end(self) -> None:
        self._unjudged.put(None)

    def _judge(self, choose: Chooser) -> None:
        def judge(node: NodeView) -> None:
            try:
                answer = choose(node)
                if not isinstance(answer, Use):
                    answer = Use(ALL_CPUS if answer is True else int(answer or 0))
                if node.name in self._judged:  # a `use` or `drop` meanwhile is the later word
                    return
                self.change(
                    node, answer.args, answer.files, cpus=ALL_CPUS if answer.cpus is None else answer.cpus
                )
            except Exception:
                tell(f"{node.name} is not used, because choosing it failed")
                self.change(node, cpus=0)
                raise

        while node := self._unjudged.get():
            if node.name not in self._judged:
                call_back(judge, node)


class NodeControl:
    _session: Session
    _nodes: Nodes

    def use(
        self,
        node: NodeRef,
        cpus: int | None = None,
        *,
        args: Iterable[Any] | None = None,
        files: Files | None = None,
        restart: bool = False,
        stop: bool = False,
    ) -> None:
        """Use this many of a node's CPUs from now on: all by default, or all but some if negative.

        With `restart`, or with new `args`, its workers finish their calls and clean up, and new ones are set up.
        `restart` also drops the files that it was sent before. With `stop` its running calls are requeued.
        """
        cpus = ALL_CPUS if cpus is None else cpus
        self._nodes.change(node, args, files, cpus=cpus, paused=False, restart=restart, stop=stop)

    def drop(self, node: NodeRef, *, stop: bool = False) -> None:
        """Start no more calls on a node, and clean up there. With `stop`, those that run are requeued."""
        self._nodes.change(node, cpus=0, stop=stop)

    def send_file(self, path: FilePath, node: NodeRef, name: str | None = None) -> None:
        """Put a file into `rota.files()` on a node, for the calls that run there and for all later ones."""
        self._nodes.change(node, files=[path] if name is None else {name: path})
        self._session.flush()

    def events(self, timeout: float | None = None) -> Iterator[Event]:
        """What happens from now until the job ends, after a `node_up` for each node that is there.

        Raises TimeoutError if nothing has happened for `timeout` seconds.
        """
        heard = queue.SimpleQueue[Event | None]()
        session = self._session
        session.listen(heard.put)
        session.at_end(lambda: heard.put(None))

        def stream() -> Iterator[Event]:
            try:
                while event := heard.get(timeout=timeout):
                    yield event
            except queue.Empty:
                raise TimeoutError(f"nothing has happened in job {session.job} for {timeout} s") from None
            finally:
                session.events.listeners = tuple(
                    each for each in session.events.listeners if each != heard.put
                )

        return stream()

    def nodes(self) -> list[NodeWork]:
        """The calls, time and bytes of each node so far."""
        return self._session.work()
