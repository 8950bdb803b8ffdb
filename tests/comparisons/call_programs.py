"""Programs that use a process pool. Each has a top level, and a body that runs with `pool` and prints what it finds."""

import textwrap
from typing import NamedTuple

ARGUMENTS = ["--rate", "5"]


class Program(NamedTuple):
    top: str
    body: str
    prints: str | None = None  # on rota; None where the pool is the only judge
    modules: dict[str, str] = {}  # noqa: RUF012
    workers: int = 2

    def script(self, pool, guarded):
        block = f"with {pool} as pool:\n" + textwrap.indent(textwrap.dedent(self.body), "    ")
        if guarded:
            block = 'if __name__ == "__main__":\n' + textwrap.indent(block, "    ")
        return textwrap.dedent(self.top), block


# These print the same on a pool and on rota.
SAME = {
    "caches": Program(
        """
        import functools
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.lru_cache(maxsize=2, typed=True)
        def square(n): return n * n
        def memoize(function):
            seen = {}
            @functools.wraps(function)
            def wrapper(n):
                seen.setdefault(n, function(n))
                return len(seen)
            return wrapper
        @memoize
        def counted(n): return n
        def use(n): return fib(n) + square(n), square.cache_parameters()
        def hits(): return fib.cache_info().misses, square.__name__
        class Shape:
            def __init__(self, side): self.side = side
            @functools.cached_property
            def area(self): return self.side**2
            @functools.cache
            def scaled(self, by): return self.area * by
        def measure(shape): return shape.area, shape.scaled(2), shape
        """,
        """
        print(pool.submit(use, 80).result(), pool.submit(fib, 30).result(), pool.submit(hits).result())
        print(list(pool.map(counted, [1, 2, 2, 3])))
        area, scaled, shape = pool.submit(measure, Shape(3)).result()
        print(area, scaled, type(shape) is Shape, vars(shape))
        """,
        workers=1,
    ),
    "dispatch and decorators": Program(
        """
        import contextlib, functools
        class Metre(float): pass
        @functools.singledispatch
        def show(value): return "other"
        @show.register
        def _(value: int): return "int"
        @show.register(Metre)
        def _(value): return "metre"
        class Printer:
            @functools.singledispatchmethod
            def show(self, value): return "any"
            @show.register
            def _(self, value: str): return "text"
        @contextlib.contextmanager
        def doubled(n): yield 2 * n
        half = functools.partial(pow, exp=0.5)
        def use(value):
            with doubled(8) as n: return show(value), Printer().show(value), half(n)
        """,
        """
        print(list(pool.map(use, [1, "a", Metre(2), True])), pool.submit(show, 3).result())
        """,
    ),
    "records": Program(
        """
        import collections, dataclasses, enum, typing
        Point = collections.namedtuple("Point", "x y", defaults=[0])
        class Pair(typing.NamedTuple):
            left: int
            right: str = "r"
        class Row(typing.TypedDict):
            name: str
        @dataclasses.dataclass(frozen=True, slots=True, order=True)
        class Key:
            number: int
        @dataclasses.dataclass
        class Config:
            key: Key
            layers: list[int] = dataclasses.field(default_factory=list)
            class Inner: pass
        class Slotted:
            __slots__ = ("value",)
            def __init__(self, value): self.value = value
        class Planet(enum.Enum):
            EARTH = (5.97, 6.37)
            HOME = (5.97, 6.37)
            def __init__(self, mass, radius): self.mass, self.radius = mass, radius
        class Mode(enum.IntFlag):
            READ = 1
            WRITE = 2
        class Colour(enum.StrEnum):
            RED = enum.auto()
        ORIGIN, BY_KEY = Point(0), {Key(1): "one"}
        def use(config, planet):
            required = [f.name for f in dataclasses.fields(config) if f.default_factory is dataclasses.MISSING]
            return (
                dataclasses.replace(config, key=Key(2)), dataclasses.asdict(config), required, Config(Key(3)),
                ORIGIN._replace(y=1), Pair(1), Row(name="n"), BY_KEY[config.key], Config.Inner.__qualname__,
                planet.mass, Planet.HOME is planet, Planet["HOME"], Mode.READ | Mode.WRITE, Colour("red"),
            )
        def bump(slotted): return Slotted(slotted.value + 1)
        """,
        """
        print(found := pool.submit(use, Config(Key(1), [2]), Planet.EARTH).result())
        print(found[0] == Config(Key(2), [2]), found[-1] is Colour.RED, pool.submit(bump, Slotted(1)).result().value)
        """,
    ),
    "hierarchies": Program(
        """
        import abc, typing
        T = typing.TypeVar("T")
        REGISTRY = {}
        class Model(abc.ABC, typing.Generic[T]):
            made = 0
            def __init_subclass__(cls, *, name):
                super().__init_subclass__()
                assert name not in REGISTRY
                REGISTRY[name] = cls
            def __init__(self): Model.made += 1
            @abc.abstractmethod
            def score(self): ...
            @classmethod
            def kinds(cls): return sorted(kind.__name__ for kind in cls.__subclasses__())
        class Linear(Model[int], name="linear"):
            def score(self): return 1
        class Deep(Linear, name="deep"):
            def score(self): return super().score() + 1
        class Plain:
            @classmethod
            def kinds(cls): return sorted(kind.__name__ for kind in cls.__subclasses__())
        class Unnamed(Plain): pass
        class Failure(Exception): pass
        def score(name): return REGISTRY[name]().score(), Model.made
        def again(kind): return kind().score(), Model.made, Model.kinds(), Plain.kinds()
        def fail(): raise Failure("why")
        """,
        """
        print(list(pool.map(score, ["linear", "deep"])), pool.submit(again, Deep).result())
        print(type(pool.submit(fail).exception()) is Failure)
        """,
        workers=1,
    ),
    "things that cannot be pickled": Program(
        """
        import concurrent.futures, logging, re, sqlite3, sys, threading
        from os import environ
        LOCK, AGAIN, LOCAL, DONE = threading.Lock(), threading.RLock(), threading.local(), threading.Event()
        WORD, LOG = re.compile(r"[a-z]+", re.I), logging.getLogger("work")
        DATABASE = sqlite3.connect(":memory:")
        THREADS = concurrent.futures.ThreadPoolExecutor(2)
        NUMBERS = (n for n in range(10))
        LAZY = None
        class Counter:
            lock, count = threading.Lock(), 0
        def connection():
            global LAZY
            LAZY = LAZY or sqlite3.connect(":memory:")
            return LAZY
        def use(text, stream=sys.stdout):
            with LOCK, AGAIN, Counter.lock:
                Counter.count += 1
                LOCAL.last = text
            LOG.debug("unseen")
            return (
                WORD.findall(text), DATABASE.execute("select 1 + 1").fetchone(), THREADS.submit(len, text).result(),
                next(NUMBERS), Counter.count, DONE.is_set(), stream is sys.stdout,
                connection().execute("select 3").fetchone(), environ is sys.modules["os"].environ, Counter(),
            )
        """,
        """
        connection()
        print([found[:-1] for found in pool.map(use, ["a B", "c"])])
        """,
        workers=1,
    ),
    "a C library": Program(
        """
        import ctypes
        LIBM = ctypes.CDLL("libm.so.6")
        LIBM.cbrt.restype = ctypes.c_double
        LIBM.cbrt.argtypes = [ctypes.c_double]
        def root(n): return round(LIBM.cbrt(n), 9)
        """,
        "print(list(pool.map(root, [8, 27])))",
        "[2.0, 3.0]\n",
    ),
    "annotations, metaclasses and closures": Program(
        """
        from __future__ import annotations
        import asyncio, dataclasses, typing
        from pathlib import Path
        from typing import Optional
        class Unit: pass
        @dataclasses.dataclass
        class Sample:
            unit: Unit
            path: Optional[Path] = None
        class Single(type):
            made = {}
            def __call__(cls): return Single.made.setdefault(cls, super().__call__())
        class Store(metaclass=Single):
            @property
            def size(self): return SIZE
            def __setstate__(self, state): self.loaded = SIZE
        class Scored(typing.Protocol):
            def score(self) -> int: ...
        class Tree:
            def __init__(self, *children): self.children = children
            def __hash__(self): return SIZE
            def grow(self) -> Tree: return Tree(self, ROOT)
        def counter():
            count = 0
            def up():
                nonlocal count
                count += 1
            return up, lambda: count
        SIZE = 3
        ROOT = Tree()
        SEEN = {ROOT}
        UP, COUNT = counter()
        async def later(): return SIZE
        def use(model: Scored | None, seen=[]):
            UP()
            seen.append(1)
            return (
                str(typing.get_type_hints(Sample)["path"]), Store() is Store(), Store().size, COUNT(), len(seen),
                Tree().grow().children[1] in SEEN, asyncio.run(later()), Path(__file__).name,
            )
        """,
        "print(list(pool.map(use, [None, None])))",
        workers=1,
    ),
    "open files": Program(
        """
        import csv, pathlib
        TEXT, BYTES = open("table.txt"), open("table.txt", "rb")
        OUT = open("out.csv", "a", newline="")
        WRITER = csv.writer(OUT)
        def use(n):
            WRITER.writerow([n, TEXT.readline().strip(), BYTES.read(1)])
            OUT.flush()
        """,
        """
        list(pool.map(use, range(2)))
        print(pathlib.Path("out.csv").read_text().split())
        """,
        modules={"table.txt": "first\nsecond\n"},
        workers=1,
    ),
    "one set of globals": Program(
        """
        import pickle
        MISSING, MODEL, LOADS = object(), None, []
        WEIGHTS = [0]
        OPTIMISER = {"of": WEIGHTS}
        def model():
            global MODEL
            if MODEL is None:
                LOADS.append(1)
                MODEL = "loaded"
            return MODEL
        def first(): return model(), len(LOADS)
        def second(given=MISSING): return model(), len(LOADS), given is MISSING
        def read(): return WEIGHTS[0]
        def step():
            OPTIMISER["of"][0] += 1
            return read()
        class Net:
            shared = None
            def ready(self):
                was, Net.shared = Net.shared, "ready"
                return was
        def saved(): return type(pickle.loads(pickle.dumps(Net()))) is Net, pickle.loads(pickle.dumps(read))()
        def linear(x): return 2 * x
        def by_name(name): return globals()[name](4), eval("linear(1)")
        """,
        """
        for function in (first, second, first, second, read, step, read, step, saved, Net().ready, Net().ready):
            print(pool.submit(function).result())
        print(pool.submit(by_name, "linear").result())
        """,
        workers=1,
    ),
    "arguments of the program": Program(
        """
        import sys, options
        def rate():
            import late
            return options.RATE, late.RATE, sys.argv[1:]
        """,
        "print(pool.submit(rate).result())",
        "(5, 5, ['--rate', '5'])\n",
        dict.fromkeys(
            ["options.py", "late.py"],
            """
            import argparse
            parser = argparse.ArgumentParser()
            parser.add_argument("--rate", type=int, default=1)
            RATE = parser.parse_args().rate
            """,
        ),
    ),
    "logging": Program(
        """
        import logging, pathlib, helper
        class Loud(logging.Formatter):
            def format(self, record): return super().format(record).upper()
        logging.basicConfig(level=logging.INFO, filename="run.log", format="%(levelname)s %(name)s %(message)s")
        logging.getLogger("quiet").setLevel(logging.ERROR)
        handler = logging.FileHandler("loud.log")
        handler.setFormatter(Loud())
        logging.getLogger("loud").addHandler(handler)
        def work():
            logging.debug("no")
            logging.info("yes")
            logging.getLogger("quiet").warning("no")
            logging.getLogger("loud").info("twice")
            helper.LOG.info("once in each")
        """,
        """
        pool.submit(work).result()
        print([pathlib.Path(name).read_text() for name in ("run.log", "loud.log", "helper.log")])
        """,
        modules={
            "helper.py": """
                import logging
                LOG = logging.getLogger(__name__)
                LOG.addHandler(logging.FileHandler("helper.log"))
            """
        },
    ),
    "warnings as errors": Program(
        """
        import warnings, old
        class Harmless(UserWarning): pass
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", category=Harmless)
        warnings.filterwarnings("ignore", message="never mind")
        def work(message, category):
            warnings.warn(message, category)
            return old.VALUE
        """,
        """
        for call in [("a", UserWarning), ("b", Harmless), ("Never mind", FutureWarning), ("c", DeprecationWarning)]:
            future = pool.submit(work, *call)
            print(repr(future.exception() or future.result()))
        """,
        "UserWarning('a')\n1\n1\nDeprecationWarning('c')\n",
        {"old.py": "import warnings\nwarnings.warn('on import')\nVALUE = 1"},
    ),
    "settings of the process": Program(
        """
        import copyreg, csv, decimal, socket, sys
        sys.setrecursionlimit(5_000)
        sys.set_int_max_str_digits(0)
        decimal.getcontext().prec = 50
        csv.field_size_limit(10**6)
        socket.setdefaulttimeout(77)
        def depth(n): return n and 1 + depth(n - 1)
        def work():
            return depth(3_000), len(str(10**5_000)), 1 / decimal.Decimal(7), csv.field_size_limit()
        """,
        "print(pool.submit(work).result(), pool.submit(socket.getdefaulttimeout).result())",
    ),
    "changes to modules": Program(
        """
        import json, config, early
        from config import OPTIONS, SEEN
        config.RATE = 5
        config.Limits.most = 9
        OPTIONS["depth"] = 3
        config.NAMES.append("b")
        config.choose("gpu")
        json.encoder.INFINITY = 7
        @config.register
        def double(n): return 2 * n
        def note():
            SEEN.append(1)
            return config.SEEN, json.encoder.INFINITY
        """,
        "print(pool.submit(config.describe).result(), pool.submit(early.rate).result(), pool.submit(note).result())",
        "(5, 9, {'depth': 3}, ['a', 'b'], 'gpu', 4) 1 ([1], 7)\n",
        {
            "config.py": """
                RATE, OPTIONS, NAMES, SEEN, DEVICE, HOOKS = 1, {"depth": 1}, ["a"], [], "cpu", {}
                class Limits: most = 1
                def choose(device):
                    global DEVICE
                    DEVICE = device
                def register(function):
                    HOOKS[function.__name__] = function
                    return function
                def describe(): return RATE, Limits.most, OPTIONS, NAMES, DEVICE, HOOKS["double"](2)
            """,
            "early.py": "from config import RATE\ndef rate(): return RATE",
        },
    ),
    "the order and the effects of imports": Program(
        """
        import config, early
        config.RATE = 5
        import late, plugin
        from sklearn.experimental import enable_iterative_imputer
        def work():
            from sklearn.impute import IterativeImputer
            return late.RATE, early.RATE, config.PLUGINS, IterativeImputer.__name__
        """,
        "print(pool.submit(work).result())",
        "(5, 1, ['mine'], 'IterativeImputer')\n",
        {
            "config.py": "RATE, PLUGINS = 1, []",
            "early.py": "from config import RATE",
            "late.py": "from config import RATE",
            "plugin.py": "import config\nconfig.PLUGINS.append('mine')",
        },
        workers=1,
    ),
    "a manager": Program(
        """
        import multiprocessing
        def work(n, queue, table, lock):
            with lock: table["sum"] += n
            queue.put(n)
        """,
        """
        with multiprocessing.get_context("spawn").Manager() as manager:
            queue, table, lock = manager.Queue(), manager.dict(sum=0), manager.Lock()
            for future in [pool.submit(work, n, queue, table, lock) for n in range(5)]:
                future.result()
            print(sorted(queue.get() for _ in range(5)), table["sum"])
        """,
        "[0, 1, 2, 3, 4] 10\n",
    ),
    "seeding in a call": Program(
        """
        import random as module, numpy
        from random import random, seed
        from numpy.random import normal
        def work(n):
            module.seed(n)
            numpy.random.seed(n)
            return random(), normal()
        def given(plain, new, old): return plain.random(), new.random(), old.rand()
        """,
        """
        print(list(pool.map(work, range(4))), list(pool.map(work, range(4))) == list(map(work, range(4))))
        generators = module.Random(1), numpy.random.default_rng(2), numpy.random.RandomState(3)
        print([pool.submit(given, *generators).result() for _ in range(2)])
        """,
    ),
    "numpy and scikit-learn": Program(
        """
        import warnings, numpy as np, sklearn
        from sklearn.base import BaseEstimator, TransformerMixin
        from sklearn.datasets import make_classification
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import cross_val_score
        from sklearn.pipeline import make_pipeline
        np.seterr(divide="raise")
        np.set_printoptions(precision=2)
        sklearn.set_config(working_memory=77)
        warnings.simplefilter("error", ConvergenceWarning)
        X, y = make_classification(2_000, random_state=0)
        class Clip(TransformerMixin, BaseEstimator):
            def __init__(self, most=1.0): self.most = most
            def fit(self, X, y=None): return self
            def transform(self, X): return np.clip(X, -self.most, self.most)
        def fit(model): return model.fit(X, y)
        def score(most): return cross_val_score(make_pipeline(Clip(most), LogisticRegression()), X, y, cv=2).mean()
        def settings(): return str(np.array([1 / 3])), sklearn.get_config()["working_memory"]
        """,
        """
        print([round(s, 6) for s in pool.map(score, [0.5, 2])], pool.submit(settings).result())
        model = pool.submit(fit, make_pipeline(Clip(), LogisticRegression())).result()
        print(type(model[0]) is Clip, model.score(X, y))
        print(type(pool.submit(fit, LogisticRegression(max_iter=1)).exception()).__name__)
        print(type(pool.submit(np.log, 0).exception()).__name__)
        """,
        workers=1,
    ),
    "packages": Program(
        """
        import importlib, xml.etree.ElementTree
        import project.steps
        from loose import tool
        def work(name):
            return project.steps.run(), tool.VALUE, xml.etree.ElementTree.fromstring("<a/>").tag, (
                importlib.import_module(f"project.{name}").data()
            )
        """,
        "print(pool.submit(work, 'plugin').result())",
        "(3, 4, 'a', 'beside')\n",
        {
            "project/__init__.py": "BASE = 1",
            "project/steps.py": "from . import BASE\ndef run():\n    from .deep.sums import TWO\n    return BASE + TWO",
            "project/deep/sums.py": "TWO = 2",
            "project/plugin.py": """
                from importlib.resources import files
                def data(): return files("project").joinpath("data.txt").read_text()
            """,
            "project/data.txt": "beside",
            "loose/tool.py": "VALUE = 4",
        },
    ),
}

_GENERATORS = """
    import random, numpy as np, noise
    from random import gauss
    from numpy.random import normal
    from noise import SHARED
    {seeding}
    RNG, OLD, PLAIN = np.random.default_rng({seed}), np.random.RandomState({seed}), random.Random({seed})
    draw = np.random.default_rng({seed}).uniform
    class Simulation:
        rng = np.random.default_rng({seed})
        def gauss(self, n): return gauss(0, 1)
        def own(self, n): return self.rng.random()
    SETTINGS = dict(rngs=[np.random.default_rng({seed})])
    def everything(n):
        import late
        return (
            gauss(0, 1), random.random(), normal(), np.random.rand(), RNG.random(), RNG.spawn(1)[0].random(),
            OLD.randn(), PLAIN.random(), draw(), SETTINGS["rngs"][0].random(), noise.draw(), SHARED.random(),
            late.RNG.random(),
        )
    def closure():
        rng = np.random.default_rng({seed})
        return lambda n: rng.random()
    IN_CLOSURE = closure()
    def draws(pool):
        columns = list(zip(*pool.map(everything, range(100))))
        columns += [list(pool.map(f, range(100))) for f in (Simulation().gauss, Simulation().own, IN_CLOSURE)]
        return [*columns, [future.result() for future in [pool.submit(random.random) for _ in range(100)]]]
"""


def with_generators(seed, body):
    top = _GENERATORS.format(seed=seed, seeding=f"random.seed({seed}); np.random.seed({seed})" * bool(seed))
    made = (
        f"import numpy as np\nRNG = SHARED = np.random.default_rng({seed})\ndef draw(): return RNG.random()"
    )
    return Program(top, body, modules={"noise.py": made, "late.py": made})
