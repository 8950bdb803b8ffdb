"""Keeps a worker like the submitter was when it submitted the call: its modules, settings and random seeds."""

import contextlib
import os
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rota.inside import generators, imports, log_settings, settings, warning_filters
from rota.inside.definitions import Definitions
from rota.inside.generators import Followed

_MOST_WARNINGS = 100
_WORDS = 624  # of a Mersenne Twister, and its position in them after seeding


class Submitter:
    def __init__(self, definitions: Definitions, tell_warning: Callable[[str], None] | None) -> None:
        self.is_random = False  # whether any generator outside the definitions needs a seed for each call
        self._definitions, self._tell_warning = definitions, tell_warning
        self._modules: str | None = None
        self._settings = b""
        self._applied: dict[str, bytes] = {}
        self._salt = b""  # so that two Executors of one program draw differently
        self._seeds: dict[str, bytes] = {}
        self._from_setup: dict[str, bytes] = {}
        self._process_wide: dict[str, Followed] = {}
        self._in_modules: dict[int, Followed] = {}
        self._new_in_modules: list[Followed] = []
        self._task: int | None = None  # while a call runs
        self._warned: set[tuple[str, ...]] = set()
        # The script's imports came before its own filters, which may make an error of what they warn of.
        self._filters_for_imports: list[Any] = list(warnings.filters)
        self._filters_known = len(self._filters_for_imports)
        imports.finder.on_own_module = self._on_own_module
        sys.meta_path.insert(0, imports.finder)
        if tell_warning:
            self._show_warning, warnings.showwarning = warnings.showwarning, self._on_warning

    def use_modules(self, blob: str | None) -> bool:
        """Says whether the worker has imported others, so that it must `start_afresh`."""
        if blob == self._modules:
            return False
        sources = {}
        if blob:
            with self._definitions.open(blob) as file:
                sources = pickle.load(file)
        self._modules = blob
        return imports.finder.use(sources)

    def start_afresh(self) -> None:
        imports.finder.forget()
        imports.finder.waiting.clear()
        self._definitions.forget()
        self._in_modules.clear()
        self._settings, self._applied, self._seeds = b"", {}, {}

    def use_settings(self, pickled: bytes) -> None:
        if pickled == self._settings:
            return
        self._settings = pickled
        self._salt, values = pickle.loads(pickled)
        for name, value in values.items():
            if name in settings.SETTINGS and value != self._applied.get(name):
                self._applied[name] = value
                with _or_warning(name):  # now, since loading it may import what is importing its library
                    apply = partial(self._apply, name, value, self._definitions.load(value))
                    imports.when_imported(settings.SETTINGS[name].module, apply)

    def use_seeds(self, seeds: dict[str, bytes]) -> None:
        """For the generators behind `random.random()` and the like, where the submitter has seeded them."""
        if (seeds := seeds | self._from_setup) != self._seeds:
            self._seeds, self._process_wide = seeds, {}
            for library in seeds:
                imports.when_imported(library, partial(self._follow_library, library))

    @contextlib.contextmanager
    def noting_seeds(self) -> Iterator[None]:
        """Around a setup: one that seeds `random` or numpy would give every worker the same draws."""
        import random

        before = random.getstate()
        yield
        if (state := random.getstate()) != before and state[1][-1] == _WORDS:  # seeded, and not drawn from
            self._from_setup["random"] = generators.digest(state, self._salt)
        numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        if numpy and numpy._bit_generator._seed_seq is None and "numpy.random" not in self._process_wide:
            self._from_setup["numpy.random"] = generators.digest(generators.state_of(numpy), self._salt)
        self.use_seeds(self._seeds)

    def follow_setup(self, made: list[Any], module: str) -> None:
        self._follow(made, module)
        self._new_in_modules.clear()

    def begin_loading(self) -> Any:
        self._task = None
        filters, warnings.filters = warnings.filters, self._filters_for_imports
        return filters

    def end_loading(self, filters: Any) -> None:
        warnings.filters = filters
        if len(self._filters_for_imports) != self._filters_known:  # a library has added its own
            self._filters_known = len(self._filters_for_imports)
            known = warning_filters.describe(filters)
            added = [f for f in self._filters_for_imports if warning_filters.describe([f])[0] not in known]
            filters += added

    def begin_call(self, task: int) -> None:
        self._task, definitions = task, self._definitions
        if self.is_random or definitions.generators or definitions.found_generators:
            groups = {id(group): group for group in definitions.generators.values()}
            in_closures, definitions.found_generators = definitions.found_generators, []
            for group in (
                self._process_wide.values(),
                self._in_modules.values(),
                *groups.values(),
                in_closures,
            ):
                for generator, base in group:
                    generators.seed(generator, base, task)

    def _apply(self, name: str, pickled: bytes, value: Any, module: types.ModuleType) -> None:
        if self._applied.get(name) is pickled:  # else it has changed again before the import
            with _or_warning(name):
                settings.SETTINGS[name].apply(module, value)

    def _follow_library(self, library: str, imported: types.ModuleType) -> None:
        if base := self._seeds.get(library):
            module, name = generators.PROCESS_WIDE[library]
            # torch's own function also seeds each GPU's generator.
            generator = _Torch(imported) if library == "torch" else getattr(sys.modules[module], name)
            self._process_wide[library], self.is_random = (generator, base), True
            if self._task is not None:
                generators.seed(generator, base, self._task)

    def _on_own_module(self, module: types.ModuleType, is_outermost: bool) -> None:
        log_settings.drop_doubles()
        self._follow([v for name, v in vars(module).items() if not name.startswith("__")], module.__name__)
        if is_outermost:  # what modules draw as they are imported must be what they drew in the submitter
            for generator, base in self._new_in_modules if self._task is not None else ():
                generators.seed(generator, base, self._task or 0)
            self._new_in_modules.clear()

    def _follow(self, values: list[Any], module: str) -> None:
        for generator in generators.find(values, module):
            if id(generator) not in self._in_modules:
                followed = generator, generators.digest(generators.state_of(generator), self._salt)
                self._in_modules[id(generator)], self.is_random = followed, True
                self._new_in_modules.append(followed)

    def _on_warning(
        self, message: Any, category: Any, filename: str, lineno: int, *rest: Any, **named: Any
    ) -> None:
        self._show_warning(message, category, filename, lineno, *rest, **named)
        fields = (*warning_filters.name_of(category), filename, str(lineno), str(message)[:3_000])
        if self._tell_warning and fields not in self._warned and len(self._warned) <= _MOST_WARNINGS:
            self._warned.add(fields)
            self._tell_warning("\n".join(fields))


@contextlib.contextmanager
def _or_warning(setting: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a locale that the node lacks, say
        text = f"the submitter's {setting} setting is not in force on {os.environ.get('ROTA_NODE')}: {error}"
        warnings.showwarning(text, RuntimeWarning, "rota", 0)


class _Torch:
    def __init__(self, torch: Any) -> None:
        self.manual_seed = torch.manual_seed
