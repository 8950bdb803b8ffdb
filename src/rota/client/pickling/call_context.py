"""What a call takes from the submitting process besides its function: the user's modules, settings and seeds.

The job holds the modules and settings that it was made with. A call says more only where it differs from them.
Looking for changes costs as much as several submits, so in a rapid series it is done only now and then.
"""

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from rota.client.notices import tell
from rota.client.pickling import main_script, seeds, serialize
from rota.client.pickling.by_value import Parts
from rota.client.pickling.module_sources import OwnModules
from rota.inside import settings
from rota.inside.definitions import IN_CONTEXT
from rota.inside.imports import Sources
from rota.model.jobs.tasks import Blob, Value

_LOOKS_IN_A_ROW = 20
_LEAST_PAUSE_S = 0.01
_PAUSE_PER_LOOK = 50  # so that looking takes a fiftieth of the time

_executors = itertools.count()


class CallContext:
    def __init__(self, *, frozen: bool = False) -> None:
        """`frozen` keeps the modules as they are now."""
        self.salt = b"%d" % next(_executors)
        self._lock = threading.RLock()
        self._thread = threading.current_thread()
        self._modules = OwnModules()
        self._frozen = frozen
        self._seeds = seeds.Seeds(self.salt)
        self._values: dict[str, Any] = {}
        self.pickled_settings: dict[str, bytes] = {}  # replaced when it changes
        self.settings = b""
        self._of_job: tuple[str | None, bytes] | None = None
        self._stored: set[str | None] = {None}
        self._looks: float = _LOOKS_IN_A_ROW
        self._look_at = self._looked_at = self._last_look_s = 0.0
        self._differs = True
        self._may_seed = False
        self._given: object = None
        self._wrapped: serialize.Pickled = b"", ()
        self._modules.refresh()
        self._read_settings()

    @property
    def sources(self) -> Sources:
        return self._modules.sources

    @property
    def chosen_seeds(self) -> dict[str, bytes]:
        """Those that the program has set, as against those that came from the system's entropy."""
        return {library: seed for library, seed in self._seeds.values.items() if seeds.is_chosen(library)}

    def for_job(self, store: Callable[[str, list[bytes]], None]) -> tuple[str | None, bytes]:
        """The modules and the settings for a new job to hold."""
        self._store_modules(store)
        self._of_job = (self._modules.digest, self.settings)
        self._differs = False
        return self._of_job

    def around(
        self, function: Value, store: Callable[[str, Parts], None], *, must_look: bool = False
    ) -> tuple[Value, tuple[str, ...]]:
        """The function as a worker is to get it, and the blob of its modules if they are not the job's."""
        is_due = must_look or time.monotonic() >= self._look_at
        if not (is_due or self._differs or self._may_seed or seeds.is_numpy_seeded()):
            return function, ()
        with self._lock:
            if is_due:
                self._look(store)
            self._seeds.refresh(self._may_seed)
            if not self._differs and not self._seeds.values:
                return function, ()
            inner = function.digest if isinstance(function, Blob) else function
            given = self._modules.digest or "", self.settings, self._seeds.values, inner
            if given != self._given:
                self._wrapped = self._wrap(*given)
                self._given = given
            return self._wrapped

    def _wrap(
        self, modules: str, settings: bytes, bases: dict[str, bytes], function: Any
    ) -> serialize.Pickled:
        """None stands for what the job holds, and an empty digest for no modules."""
        same_modules = self._of_job is not None and modules == (self._of_job[0] or "")
        same_settings = self._of_job is not None and settings == self._of_job[1]
        context = None if same_modules else modules, None if same_settings else settings, bases
        wrapped = IN_CONTEXT + pickle.dumps((*context, function), 5)
        return wrapped, (modules,) if modules and not same_modules else ()

    def _look(self, store: Callable[[str, Parts], None]) -> None:
        began_s = time.thread_time()
        if not self._frozen:
            self._modules.refresh()
        self._store_modules(store)
        # Some settings belong to a thread, and one that runs callbacks has only the defaults.
        if threading.current_thread() in (self._thread, threading.main_thread()):
            self._read_settings()
        self._differs = (self._modules.digest, self.settings) != self._of_job
        self._may_seed |= self._modules.may_seed or main_script.current().may_seed
        self._pace(time.thread_time() - began_s)

    def _pace(self, look_s: float) -> None:
        """Each pause that has passed earns a look, and some can be saved up."""
        usual_s = min(look_s, self._last_look_s)  # one after an edit takes longer
        self._last_look_s = look_s
        now = time.monotonic()
        pause_s = max(_LEAST_PAUSE_S, _PAUSE_PER_LOOK * usual_s)
        self._looks = min(self._looks + (now - self._looked_at) / pause_s, _LOOKS_IN_A_ROW)
        self._looks = max(self._looks - 1, 0)
        self._looked_at = now
        self._look_at = now if self._looks >= 1 else now + pause_s

    def _store_modules(self, store: Callable[[str, Any], None]) -> None:
        if (digest := self._modules.digest) not in self._stored:
            assert digest
            parts = Parts()
            parts.write(self._modules.data)
            store(digest, parts)
            self._stored.add(digest)

    def _read_settings(self) -> None:
        values = settings.read()
        has_changed = False
        for name, value in values.items():
            with contextlib.suppress(ValueError):  # it holds an array
                if name in self._values and value == self._values[name]:
                    continue
            try:
                self.pickled_settings = self.pickled_settings | {name: b"".join(serialize.dumps(value))}
                has_changed = True
            except Exception as error:
                tell(f"calls will run without this program's {name} settings: {error}")
        self._values = values
        if has_changed:
            self.settings = pickle.dumps((self.salt, self.pickled_settings), 5)
