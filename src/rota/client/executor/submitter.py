"""From a function and its arguments to a call in the session: its pickles, its inputs, its text and its key."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rota import inside
from rota.client.executor import call_inputs
from rota.client.executor.futures import Future, found_in_call
from rota.client.executor.node_control import Nodes
from rota.client.executor.session import Session
from rota.client.executor.values.shared_values import SharedValues
from rota.client.pickling.call_context import CallContext
from rota.client.pickling.call_texts import Signature, signature_of
from rota.client.pickling.serialize import Packer
from rota.model.jobs.node_setup import SentFile
from rota.model.jobs.submissions import Submission
from rota.model.jobs.tasks import Blob, Value

if TYPE_CHECKING:
    from rota.client.cache.call_keys import Callee, CallKeys, Key


@dataclass(slots=True)
class Pickled:
    """A function as a worker is to get it. A `map` has one for all its calls."""

    value: Value
    blobs: tuple[str, ...]
    futures: dict[Future[Any], None]  # that it holds
    signature: Signature
    callee: "Callee | None"
    follows_directory: bool = True  # the program can write files between two of its calls

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError("only a worker calls it")


class Submitter:
    def __init__(self, session: Session, nodes: Nodes, context: CallContext | None) -> None:
        self.shared_values = SharedValues(session)
        self._session = session
        self._nodes = nodes
        self._context = context
        self._packer = Packer(session.add_blob, self.shared_values.carry)
        self._keys: CallKeys | None = None

    def use_cache(self, submission: Submission, hooks: object) -> None:
        from rota.client.cache.call_keys import CallKeys

        assert self._context
        self._keys = CallKeys(submission, hooks, self._context, self.shared_values.carry)
        self._session.downloads.keeps_all = True  # the next run wants the results between calls too
        if submission.policy.constraints.chosen and submission.spec.program.setup:  # type: ignore[union-attr]
            self._keys.turn_off("`choose` can give the setup other arguments on each node")

    def pickle(self, fn: Callable[..., Any], *, for_map: bool = False) -> Pickled:
        futures: dict[Future[Any], None] = {}
        token = found_in_call.set(futures)
        try:
            value, blobs = self._packer.function(fn, reused=for_map)
        finally:
            found_in_call.reset(token)
        if type(value) is Blob:
            blobs += (value.digest,)
        function = value
        if self._context:
            must_look = for_map or self._keys is not None
            function, more = self._context.around(value, self._session.add_blob, must_look=must_look)
            blobs += more
        callee = self._keys.callee(fn, value, futures) if self._keys else None
        return Pickled(function, blobs, futures, signature_of(fn), callee)

    def submit(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        node: str | None = None,
        files: tuple[SentFile, ...] = (),
    ) -> Future[Any]:
        session = self._session
        shown = signature_of(fn) if files else None
        shown_args = args
        if files:
            args = [(file.name, file.blob, file.mode) for file in files], fn, *args
            fn = inside.with_files
        try:
            function = fn if type(fn) is Pickled else self.pickle(fn)
            futures = function.futures.copy()
            item, blobs = self._arguments(args, kwargs, futures)
            key = self._key(function, (args, kwargs, node), futures) if self._keys else None
        except Exception as error:  # as with a process pool, only this call fails
            session.check_open()
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        if futures and (ended := call_inputs.ended_here(futures)):
            session.check_open()
            return ended
        if function.follows_directory:
            session.look_for_changes()
        inputs = call_inputs.named(session, futures) if futures else ()
        blobs = function.blobs + blobs
        signature = shown or function.signature
        about = signature, signature.arguments(shown_args, kwargs), key and key.digest
        attached = tuple(file.blob for file in files) if files else ()
        future = session.add(function.value, item, blobs + attached, node, inputs, about)
        if key and function is not fn:  # the equal calls of a map are always repeats
            future._repeats = key.repeats
        if futures:
            call_inputs.claim(futures, session, future)
        if self._packer.class_blobs:
            future._class_blobs = tuple(self._packer.class_blobs.intersection(blobs))
        return future

    def _arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], futures: dict[Future[Any], None]
    ) -> tuple[bytes, tuple[str, ...]]:
        """Adds those among them to `futures`."""
        token = found_in_call.set(futures)
        try:
            item, blobs = self._packer.arguments(args, kwargs)
        finally:
            found_in_call.reset(token)
        if futures:
            call_inputs.check(self._session, futures)
            of_inputs = self.shared_values.class_blobs_of(futures)
            self._packer.class_blobs.update(of_inputs)
            blobs += of_inputs
        return item, blobs

    def _key(self, function: Pickled, given: object, futures: dict[Future[Any], None]) -> "Key":
        assert self._keys
        if self._nodes.has_own_inputs:
            self._keys.turn_off("a node has been sent files or arguments of its own")
        return self._keys.key(function.callee, given, futures, self._session.next_position)
