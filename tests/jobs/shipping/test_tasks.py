"""A task gives what the same call gives on a deep copy of its caller's state."""

import functools
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

MODULE = """
    import contextvars, ctypes, functools, logging, os, threading
    import numpy as np

    class OwnLogger(logging.Logger):
        def prepare(self):
            self.setLevel(logging.INFO)

    logging.setLoggerClass(OwnLogger)
    log = logging.getLogger("model")
    logging.setLoggerClass(logging.Logger)
    log.prepare()

    K, PARAMS, REGISTRY, MISSING = 1, {"k": 1}, [], object()
    WORK = np.zeros(4)
    INNER = WORK[1:-1]
    POINTER = ctypes.POINTER(ctypes.c_double)
    STAMP, PID = os.urandom(8), os.getpid()
    LOG = None
    MODE = contextvars.ContextVar('mode', default=0)

    def tag(own=os.getpid()):
        return own == os.getpid(), K

    def rate(*_):
        return 10 * K * PARAMS["k"]

    def set_mode(mode):
        return MODE.set(mode)

    class Base:
        pass

    def is_default(x=MISSING):
        return x is MISSING

    @functools.cache
    def cached():
        return K
"""
# Each leaves `got` and `right`.
PROGRAMS = {
    "a sweep of maps over a class's attribute and a module's": """
        class Params:
            dt = 1
        def slow(_):
            time.sleep(0.005)
            return Params.dt, model.K, getattr(Params, "late", 0)
        maps = []
        for Params.dt, model.K in (1, 4), (2, 5):
            maps.append(pool.map(slow, range(30)))
        Params.late = 1
        maps.append(pool.map(slow, range(30)))
        got, right = [set(it) for it in maps], [{(1, 4, 0)}, {(2, 5, 0)}, {(2, 5, 1)}]
    """,
    "a name that was imported is the module's object": """
        from model import PARAMS, rate
        def case(k):
            PARAMS["k"] = k
            return rate()
        got, right = list(pool.map(case, [2, 3, 4])), [20, 30, 40]
    """,
    "functions and classes have the same globals": """
        VISCOSITY = 1
        class Pipe:
            def drag(self):
                return 2 * VISCOSITY
        def case(pipe, viscosity):
            global VISCOSITY
            VISCOSITY = viscosity
            return pipe.drag()
        got, right = [pool.submit(case, Pipe(), it).result() for it in (2, 3)], [4, 6]
    """,
    "subclasses, enums and hooks": """
        import enum
        class Force:
            made = []
            def __init_subclass__(cls, size):
                cls.size = size
                Force.made.append(size)
        class Gravity(Force, size=2): pass
        class Drag(Force, size=3): pass
        class Gas(enum.Enum):
            HELIUM = 4.0, 1.67
            def __init__(self, mass, gamma):
                self.mass = mass
        def look(gas, _):
            return gas, gas.mass, [it.size for it in Force.__subclasses__()], Force.made
        got = pool.submit(look, Gas.HELIUM, Drag()).result()
        right = Gas.HELIUM, 4, [2, 3], [2, 3]
    """,
    "a singleton and a structure": """
        import ctypes
        class Config:
            _instance = None
            def __new__(cls):
                cls._instance = cls._instance or super().__new__(cls)
                return cls._instance
        class Pair(ctypes.Structure):
            _fields_ = [("x", ctypes.c_double * 2)]
        Config().dt = 3
        got = pool.submit(lambda: (Config().dt, Pair((1, 2)).x[1], model.POINTER.__name__)).result()
        right = 3, 2, "LP_c_double"
    """,
    "views stay views": """
        TABLE = np.zeros((2, 2))
        ROW = TABLE[1]
        model.WORK[1] = 5
        def fill():
            TABLE[...], model.WORK[2] = 1, 7
            return ROW.sum(), model.INNER.sum()
        got, right = pool.submit(fill).result(), (2, 12)
    """,
    "an argument is the global that it was": """
        class Material: pass
        DENSITY = {(steel := Material()): 7.8}
        calls = (lambda it: DENSITY[it], steel), (model.is_default, model.MISSING)
        got, right = [pool.submit(*it).result() for it in calls], [7.8, True]
    """,
    "a cache follows what it depends on": """
        got, right = [pool.submit(model.cached).result() for model.K in (1, 2, 3)], [1, 2, 3]
    """,
    "a module has the caller's values, but its own pid": """
        got = pool.submit(lambda: (model.STAMP, model.PID == os.getpid(), model.log.level)).result()
        right = model.STAMP, True, 20
    """,
    "an import does not register twice": """
        text = "import model; model.REGISTRY.append('p'); f = lambda: model.REGISTRY"
        open("plugin.py", "w").write(text)
        pool.submit(lambda: model.REGISTRY).result()
        import plugin
        got, right = [pool.submit(plugin.f).result() for _ in range(4)], [["p"]] * 4
    """,
    "a module that only the task imports sees what the caller has set": """
        open("derived.py", "w").write("from model import K, WORK; N = K * len(WORK)")
        model.K, model.WORK = 2, np.zeros(9)
        def late():
            import derived
            return derived.N
        got, right = pool.submit(late).result(), 18
    """,
    "the directory, the environment and settings": """
        import decimal
        def look():
            found = os.getcwd(), os.getenv("CASE"), np.geterr()["over"], decimal.getcontext().prec
            os.chdir("/")
            return found
        got, right = [], []
        for n, how in enumerate(["raise", "ignore", "ignore"], 1):
            os.mkdir(str(n)), os.chdir(str(n)), np.seterr(over=how)
            os.environ["CASE"], decimal.getcontext().prec = str(n), n
            got += [pool.submit(look) for _ in range(3)]
            right += [(os.getcwd(), str(n), how, n)] * 3
        got = [it.result() for it in got]
    """,
    "settings of libraries": """
        import matplotlib, scipy.constants, scipy.special
        scipy.constants.G, matplotlib.rcParams["figure.dpi"] = 1.0, 33
        scipy.special.seterr(loss="warn")
        def look():
            dpi = matplotlib.rcParams["figure.dpi"]
            return scipy.constants.G, dpi, scipy.special.geterr()["loss"]
        got, right = pool.submit(look).result(), (1, 33, "warn")
    """,
    "what the script sets in a library, and no task names": """
        import builtins, csv, functools, io, math, tempfile, pandas as pd, PIL.Image, dask
        from scipy import constants as c
        FACTOR = 3
        PIL.Image.MAX_IMAGE_PIXELS = 10
        tempfile.tempdir = os.getcwd()
        c.physical_constants["own"] = 5, "", 0
        pd.Series.thrice = lambda self: FACTOR * self.sum()
        builtins.print = functools.partial(print, end="!")
        os.umask(0o077), csv.field_size_limit(99), dask.config.set({"array.chunk-size": "1 MiB"})
        def look():
            import dask.config
            from PIL import Image
            print(1, file=(out := io.StringIO()))
            try:
                Image.new("1", (9, 9)).crop((0, 0, 8, 8))
            except Image.DecompressionBombError:
                size = dask.config.get("array.chunk-size")
                return (
                    tempfile.gettempdir(), c.value("own"), pd.Series([2]).thrice(), out.getvalue(),
                    os.umask(0o077), csv.field_size_limit(), size,
                )
        got, right = [pool.submit(look).result()], [look()]
        PIL.Image.MAX_IMAGE_PIXELS = None
        got, right = [*got, pool.submit(look).result()], [*right, None]
        assert right[0][1:4] == (5, 6, "1!")
    """,
    "what only looks like a setting": """
        import typing, matplotlib.pyplot as plt, matplotlib
        kind: typing.Literal["a"] = "a"
        plt.rcParams.update({"figure.dpi": 50})  # and not typing.Optional["b"] = 1
        look = lambda: (plt.rcParams is matplotlib.rcParams, plt.rcParams["figure.dpi"])
        got, right = pool.submit(look).result(), (True, 50)
    """,
    "what a module's function has set in a library": """
        with open("tuning.py", "w") as file:
            file.write("def tune():\\n from PIL import Image as I\\n I.MAX_IMAGE_PIXELS, _ = 7, 0")
        import tuning
        tuning.tune()
        look = lambda: vars(__import__("PIL.Image").Image)["MAX_IMAGE" + "_PIXELS"]
        got, right = pool.submit(look).result(), 7
    """,
    "a library's setter": """
        sys.path.append("site-packages")
        import large
        large.set_options(order=4)
        large.set_level(2)
        got, right = pool.submit(lambda: large.compute()).result(), 8
    """,
    "a backend and units that were added": """
        import matplotlib, astropy.units as u
        matplotlib.use("svg")
        u.add_enabled_units([u.def_unit("span", 9 * u.m), u.imperial.mile])
        def look():
            return matplotlib.get_backend(), u.Unit("span").to("m"), round(u.Unit("mile").to("m"))
        got, right = pool.submit(look).result(), ("svg", 9, 1609)
    """,
    "a setting that cannot be sent is refused": """
        import socket, PIL.Image
        PIL.Image.MAX_IMAGE_PIXELS = socket.socket()
        got = "PIL.Image.MAX_IMAGE_PIXELS cannot be sent" in str(pool.submit(abs, 1).exception())
        PIL.Image.MAX_IMAGE_PIXELS = 1
        got, right = (got, pool.submit(abs, -1).result()), (True, 1)
    """,
    "pandas' frames that share memory until one is written": """
        import pandas as pd
        whole = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
        column, same = whole["a"], whole.copy(deep=False)
        def write():
            column.iloc[0] = same.iloc[1, 1] = 100
            return whole.sum().sum()
        got, right = pool.submit(write).result(), write()
    """,
    "a class that Numba compiles": """
        from numba.experimental import jitclass
        with open("boxes.py", "w") as file:
            file.write("import numba.experimental as e\\n@e.jitclass\\nclass Box:\\n n: int\\n")
            file.write(" def __init__(self): self.n = 5")
        import boxes
        @jitclass
        class Bag:
            n: int
            def __init__(self, n):
                self.n = n * SCALE
        got = []
        for SCALE in 1, 2, 3:
            got += set(pool.map(lambda n: Bag(n).n + boxes.Box().n, [7] * 4))
        right = [12, 19, 26]
    """,
    "matplotlib's values change between submits": """
        import matplotlib.colors, matplotlib.pyplot as plt
        norm, got = matplotlib.colors.Normalize(0, 1), []
        def look():
            return plt.Line2D([], []).get_linewidth(), norm.vmax, matplotlib.colors.to_hex("r")
        for n in 2, 3, 4:
            plt.rc("lines", linewidth=n), norm.autoscale([0, n])
            matplotlib.colors.get_named_colors_mapping().update(r=f"#00000{n}")
            got.append(pool.submit(look).result())
        right = [(n, n, f"#00000{n}") for n in (2, 3, 4)]
    """,
    "a compiled function follows its globals": """
        import numba
        scale, got = numba.njit(lambda x: K * x), []
        for K in 1, 2, 3:
            got.append(pool.submit(scale, 10).result())
        right = [10, 20, 30]
    """,
    "a subclass that only a task imports": """
        with open("plugin.py", "w") as file:
            file.write("import model\\nclass Late(model.Base): pass")
        class Early(model.Base):
            pass
        def look():
            import plugin
            return [it.__name__ for it in model.Base.__subclasses__()]
        got, right = pool.submit(look).result(), ["Early", "Late"]
    """,
    "a cached method keeps its results": """
        import functools
        class Cell:
            k = 2
            @functools.cache
            def twice(self):
                return 2 * self.k
        (cell := Cell()).twice()
        cell.k = 5
        got, right = pool.submit(lambda: cell.twice()).result(), 4
    """,
    "a patch that calls what it replaces": """
        import math
        pool.submit(lambda: np.mean([math.sqrt(1)])).result()
        mean, sqrt = np.mean, math.sqrt
        np.mean, math.sqrt = lambda x: mean(x) + 1, lambda x: sqrt(x) + 1
        got, right = pool.submit(lambda: np.mean([math.sqrt(4)])).result(), 4
    """,
    "a setting is taken back": """
        import calendar, decimal, scipy.constants as c
        from unittest import mock
        def look():
            week, table = calendar.monthcalendar(2024, 1)[0], __import__("scipy").constants
            return week[0], hasattr(np, "own"), table.find("own one"), decimal.Context().prec
        np.own, decimal.DefaultContext.prec = 1, 5
        calendar.setfirstweekday(6)
        with mock.patch.dict(c.physical_constants, {"own one": (1, "", 0)}):
            known = lambda: len(c.physical_constants)
            got = [pool.submit(look).result(), pool.submit(known).result()]
            right = [look(), known()]
        del np.own
        got += pool.submit(look).result(), pool.submit(known).result()
        right += look(), known()
    """,
    "a module sets in a library what cannot be sent": """
        with open("tuning.py", "w") as file:
            file.write("import socket, PIL.Image; PIL.Image.LINK = socket.socket()")
        import tuning
        look = lambda: hasattr(__import__("PIL.Image").Image, "LINK")
        got, right = pool.submit(look).result(), True
    """,
    "a setting waits until its package is whole": """
        import sympy
        def look():
            import sympy.abc
            return str(sympy.abc.x + sympy.abc.x)
        with sympy.evaluate(False):
            got, right = pool.submit(look).result(), "x + x"
    """,
    "a reload changes a method, and old instances keep theirs": """
        import importlib
        old, got = model.Base(), []
        for n in 1, 2:
            with open("model.py", "a") as file:
                file.write(f"\\nclass Base:\\n    def go(self): return {n}\\n")
            importlib.reload(model)
            new = model.Base()
            look = lambda _: (model.Base().go(), new.go(), hasattr(old, "go"))
            got += *set(pool.map(look, range(9))), pool.submit(new.go).result()
        right = [(1, 1, False), 1, (2, 2, False), 2]
    """,
    "a module's dispatcher gets another function": """
        with open("kinds.py", "w") as file:
            file.write("import functools\\nname = functools.singledispatch(lambda it: 'any')")
        import kinds
        look = lambda _: kinds.name(1)
        got = [set(pool.map(look, range(9)))]
        kinds.name.register(int, lambda it: "int")
        got, right = [*got, set(pool.map(look, range(9)))], [{"any"}, {"int"}]
    """,
    "registrations by a module": """
        with open("style.py", "w") as file:
            file.write("import matplotlib as m, matplotlib.colors as c\\n")
            file.write("m.colormaps.register(c.ListedColormap(['r', 'b'], name='own'))")
        import style, matplotlib
        got, right = pool.submit(lambda: matplotlib.colormaps["own"].N).result(), 2
    """,
    "a precision holds for what an import computes": """
        import mpmath
        mpmath.mp.dps = 40
        with open("third.py", "w") as file:
            file.write("import mpmath\\nTHIRD = str(mpmath.mpf(1) / 3)")
        got, right = pool.submit(lambda: __import__("third").THIRD).result(), "0." + 40 * "3"
    """,
    "context variables": """
        import contextvars
        OWN, got = contextvars.ContextVar("own"), []
        look = lambda: got.append(pool.submit(lambda: (model.MODE.get(), OWN.get(0))).result())
        look()
        tokens = model.set_mode(1), OWN.set(2)
        look()
        for token in tokens:
            token.var.reset(token)
        look()
        right = [(0, 0), (1, 2), (0, 0)]
    """,
    "the interpreter's own objects under other names": """
        import decimal
        from sys import path
        context = decimal.getcontext()
        def look():
            context.prec = 3
            return str(decimal.Decimal(1) / 3), path is sys.path
        got, right = pool.submit(look).result(), ("0.333", True)
    """,
    "a default that is each process's own": """
        model.K = 2
        got, right = pool.submit(model.tag).result(), (True, 2)
    """,
    "a cache keeps what the caller has worked out": """
        import functools
        got, right = [], []
        for size, typed in (None, False), (None, True), (8, False), (8, True):
            @functools.lru_cache(size, typed)
            def draw(*args, **kwargs):
                return os.urandom(8)
            def look():
                return draw(), draw(1), draw((1, 2.5)), draw(1, "b", c=3, d=None), draw(c=1)
            for _ in range(2):
                draw.cache_clear()
                right.append(look())
                got.append(pool.submit(look).result())
        model.cached()
        model.K = 2
        got, right = (got, pool.submit(model.cached).result()), (right, 1)
    """,
    "a module that only tasks import follows the values that it has used": """
        with open("plugin.py", "w") as file:
            file.write("import model; model.REGISTRY.append('plugin'); TWICE = 2 * model.K")
        def look(_):
            import plugin
            return (*model.REGISTRY, plugin.TWICE)
        got = [set(pool.map(look, range(9)))]
        model.REGISTRY.append("own")
        got.append(set(pool.map(look, range(9))))
        model.K = 2
        got.append(set(pool.map(look, range(9))))
        import plugin
        got.append(set(pool.map(look, range(9))))
        right = [{("plugin", 2)}, {("own", "plugin", 2)}, *[{("own", "plugin", 4)}] * 2]
    """,
    "a late import of what the caller has imported registers once": """
        with open("plugin.py", "w") as file:
            file.write("import model; model.REGISTRY.append('plugin')")
        import plugin
        def look(_):
            import plugin
            return tuple(model.REGISTRY)
        got, right = set(pool.map(look, range(9))), {("plugin",)}
    """,
    "what cannot be sent is refused at its use": """
        model.LOG = open(os.devnull, "w")
        error = pool.submit(lambda: model.LOG and model.LOG.write("")).exception()
        got, right = (type(error), "model.LOG cannot be sent" in str(error)), (dpm.UsageError, True)
    """,
    "seeding reaches a function that was imported by name": """
        from numpy.random import normal
        def trial(seed):
            np.random.seed(seed)
            return normal()
        got, right = list(pool.map(trial, range(6))), list(map(trial, range(6)))
    """,
}
LARGE = """
    for n in range(40):
        __import__(f"large.part{n}")
    _options, _level = {"order": 1, "name": "a"}, [1]
    set_options, get_options = _options.update, _options.copy
    set_level, get_level = _level.append, lambda: _level[-1]
    compute = lambda: _options["order"] * _level[-1]
"""
START = """
    import os, sys, time
    sys.dont_write_bytecode = True
    import dpm, numpy as np, model
    with dpm.Executor(2) as pool:"""
END = """
    assert got == right, got
"""


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_its_serial_result(launcher, name):
    launcher.write(MODULE, "model.py")
    launcher.write(LARGE, "site-packages/large/__init__.py")
    for n in range(40):
        launcher.write("", f"site-packages/large/part{n}.py")
    launcher.python(START + PROGRAMS[name] + END, n=None)


def test_what_the_script_has_registered_with_a_library_is_registered_in_a_worker(launcher):
    script = """
        import atexit, csv, numbers, sqlite3, dpm, numba.extending, numpy as np, pandas as pd

        @pd.api.extensions.register_series_accessor("own")
        class Own:
            def __init__(self, series):
                self.total = series.sum()

        @numba.extending.register_jitable
        def more(x):
            return x + 1

        def look():
            stored = sqlite3.connect(":memory:").execute("select ?", [np.int64(3)]).fetchone()[0]
            compiled, is_number = numba.njit(lambda: more(3))(), issubclass(Own, numbers.Number)
            total = int(pd.Series([2]).own.total)
            return total, stored, compiled, is_number, csv.list_dialects()[3:]

        atexit.register(print, "once")
        sqlite3.register_adapter(np.int64, int)
        pool = dpm.Executor(1)
        print(pool.submit(look).result())
        numbers.Number.register(Own)
        csv.register_dialect("bars", delimiter="|")
        print(pool.submit(look).result())
    """
    right = "(2, 3, 4, False, [])", "(2, 3, 4, True, ['bars'])", "once"
    assert tuple(launcher.python(script, n=None).stdout.splitlines()) == right


def test_what_an_initializer_sets_stays_and_the_rest_follows_the_caller(launcher):
    script = """
        import os, sys, tempfile, dpm, numpy as np
        CONFIG, STAGES, LARGE = {"rate": 1}, [1], dict.fromkeys(range(5000), 0)

        class Detector:
            gain = bias = 1

        def start():
            CONFIG["device"], Detector.gain, LARGE[0] = "cpu", 10, 7
            STAGES.append("own")
            os.chdir(tempfile.mkdtemp(dir="."))
            os.environ["OWN"] = "worker's"
            np.seterr(over="ignore")
            np.set_printoptions(precision=2)
            sys.path.append("last")

        def look():
            errors = np.geterr()["over"], np.geterr()["divide"], str(np.array([1e-9, 1 / 3]))
            values = CONFIG, STAGES, LARGE[0], LARGE[1], Detector.gain, Detector.bias
            paths = sys.path[0], sys.path[-1]
            return *values, os.getcwd() != HOME, os.environ["OWN"], *errors, *paths

        HOME = os.getcwd()
        with dpm.Executor(1, initializer=start) as pool:
            pool.submit(look).result()
            np.set_printoptions(suppress=True)
            sys.path.insert(0, "first")
            CONFIG["rate"] = Detector.bias = LARGE[1] = 2
            STAGES.append(2)
            os.environ["OWN"] = "caller's"
            np.seterr(divide="raise")
            print(pool.submit(look).result())
    """
    right = {"rate": 2, "device": "cpu"}, [1, 2, "own"], 7, 2, 10, 2, True, "worker's"
    right += "ignore", "raise", "[0.   0.33]", "first", "last"
    assert launcher.python(script, n=None).stdout == f"{right}\n"


@pytest.mark.parametrize("name", ["TABLE", "HELD['table']", "model.WORK"])
def test_an_array_that_both_the_initializer_and_the_caller_change_is_refused(launcher, name):
    launcher.write(MODULE, "model.py")
    script = f"""
        import dpm, numpy as np, model
        TABLE, HELD = np.zeros(4), dict(table=np.zeros(4), other=1)

        def start():
            {name}[0] = 1

        with dpm.Executor(1, initializer=start) as pool:
            look = lambda: pool.submit(lambda: {name}.sum())
            HELD["other"] = 2
            print(look().result())
            {name}[1] = 2
            print(look().exception())
            {name}[1] = 0
            print(look().result())
    """
    first, refusal, last = launcher.python(script, n=None).stdout.splitlines()
    assert (first, last) == ("1.0", "1.0") and f"have changed {name} in place" in refusal


def first(array):
    time.sleep(0.005)
    return array[0]


@pytest.mark.parametrize("size", [1, 8191, 8192, 10**5, 3 * 10**6])
def test_arguments_are_taken_as_they_are_at_the_call(pool, size):
    array = np.zeros(size)
    futures = [pool.submit(first, array) for array[0] in (0, 1, 1, 1, 2, 3, 3, 3, 3, 4)]
    results = pool.map(first, (array for array[0] in range(12)))
    array[0] = -1
    assert [it.result() for it in futures] == [0, 1, 1, 1, 2, 3, 3, 3, 3, 4]
    assert list(results) == list(range(12))


@pytest.mark.parametrize("has_device", [False, True])
def test_a_write_to_any_page_of_a_large_global_is_seen(launcher, has_device):
    """With a device the array is hashed, as it is on a kernel that cannot watch pages."""
    script = f"""
        import os, dpm, numpy as np
        if {has_device}:
            import mpi4py
            mpi4py.rc.initialize = False
            from mpi4py import MPI
        table = np.zeros(10**6)
        with dpm.Executor(1) as pool, open("/dev/zero", "rb", buffering=0) as zeros:
            def check():
                for _ in range(4):
                    assert pool.submit(lambda: table.sum()).result() == table.sum()
            for index in 0, 511, 512, 500_000, -512, -1:
                check()
                table[index] += 1
            check()
            zeros.readinto(table[499_000:501_000])  # the kernel writes
            check()
    """
    launcher.python(script, n=None)


def relax(start, push):
    start += push
    return start[-1]


@pytest.mark.parametrize("size", [3, 10**4, 10**5])
@pytest.mark.parametrize("chunksize", [None, 7])
def test_each_call_has_its_own_copy_of_what_its_function_is_bound_to(pool, size, chunksize):
    fn = functools.partial(relax, np.zeros(size))
    assert list(pool.map(fn, [1, 0, 0, 0, 1] * 8, chunksize=chunksize)) == [1, 0, 0, 0, 1] * 8


class Dice(random.Random):
    pass


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda it: it.random()),
        pytest.param(
            np.random.default_rng,
            lambda it: it.spawn(1)[0].random(),
            marks=pytest.mark.skipif(np.__version__ < "2", reason="a deep copy loses the seed"),
        ),
        (np.random.RandomState, lambda it: it.random()),
        (np.random.SeedSequence, lambda it: np.random.default_rng(it.spawn(1)[0]).random()),
        (random.Random, lambda it: it.random()),
        (Dice, lambda it: it.random()),
    ],
)
def test_calls_never_repeat_each_others_draws_unless_seeded_alike(pool, make, draw):
    def draws(chunksize):
        shared = make(1)
        found = list(pool.map(lambda _: draw(shared), range(20), chunksize=chunksize))
        found += [pool.submit(lambda: draw(shared)).result() for _ in range(5)]
        return found + list(pool.map(draw, [shared] * 5))

    assert len(set(found := draws(None))) == 30
    assert found == draws(1) == draws(8) and found[0] == draw(make(1))
    assert list(pool.map(draw, map(make, [1, 2, 2]))) == [draw(make(it)) for it in (1, 2, 2)]


def test_the_global_generators_give_draws_that_follow_from_the_callers_seed(launcher):
    script = """
        import random, sys, dpm, numpy as np
        random.seed(1), np.random.seed(1)
        with dpm.Executor(int(sys.argv[1])) as pool:
            print(*pool.map(lambda _: f"{random.random()} {np.random.random()}", range(50)))
    """
    one, two = (launcher.python(script, size, n=None).stdout.split() for size in (1, 2))
    assert one == two and len(set(one)) == 100


def test_a_data_frame_comes_back_as_it_went(pool):
    import pandas as pd

    columns = {"a": [1, 2], "text": ["x", None], "b": [3, 4], "kind": pd.Categorical(["u", "v"])}
    times = pd.date_range("2020", periods=2, tz="UTC")
    plain = pd.DataFrame(columns | {"time": times, "maybe": pd.array([1, None])})
    noted = plain.copy()
    noted.attrs["unit"] = "m"
    frames = [plain, noted, plain.T, plain[::-1], plain[:0], plain[[]], plain.set_index(times)]
    frames += [plain.rename_axis(index="i"), plain.rename_axis(columns="c"), plain[["a", "a"]]]
    for got, right in zip(pool.map(lambda it: it, frames), frames, strict=True):
        pd.testing.assert_frame_equal(got, right, check_index_type=True, check_column_type=True)
        assert got.attrs == right.attrs


def test_writes_to_a_memory_map_reach_its_file(pool, tmp_path):
    frames = np.lib.format.open_memmap(tmp_path / "frames.npy", "w+", int, (4, 3))
    list(pool.map(lambda row, n: row.fill(n), frames[:2], [1, 2]))
    pool.submit(lambda: np.asarray(frames)[2:, ::2].fill(3)).result()
    assert np.load(tmp_path / "frames.npy").tolist() == [[1] * 3, [2] * 3, [3, 0, 3], [3, 0, 3]]
    os.remove(tmp_path / "frames.npy")
    for array in frames, np.frombuffer(multiprocessing.RawArray("d", 3)):
        assert "would not reach" in str(pool.submit(len, array).exception())


def test_a_task_can_use_a_managers_proxy(launcher):
    script = """
        import multiprocessing, dpm
        with multiprocessing.get_context("fork").Manager() as manager, dpm.Executor(2) as pool:
            seen = manager.list()
            list(pool.map(lambda shared, n: shared.append(n), [seen] * 3, range(3)))
            pool.submit(lambda: seen.append(3)).result()
            print(sorted(seen))
    """
    assert launcher.python(script, n=None).stdout == "[0, 1, 2, 3]\n"


class Record:
    def __init__(self, fields):
        vars(self).update(fields)

    def __repr__(self):
        return f"Record({vars(self)})"


NUMBERS = arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.complex_number_dtypes()
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers(), st.binary()),
    st.text(st.characters()),
    NUMBERS.flatmap(arrays.from_dtype),
    arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0, max_side=2)),
)
KEYS = st.text(max_size=2)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        *(st.lists(inner), st.tuples(inner, inner), st.dictionaries(KEYS | st.integers(), inner)),
        st.dictionaries(KEYS, inner).map(Record),
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(st.lists(VALUES, max_size=4))
def test_any_value_comes_back_as_it_went_and_shares_what_it_shared(pool, values):
    assert repr(list(pool.map(lambda it: it, values))) == repr(values)
    shared = pool.submit(lambda it: it, [values, (values, 1)]).result()
    assert shared[0] is shared[1][0]
