"""Random programs that submit tasks between changes of their state, and the oracle for them.

``python random_programs.py WAY SEED...`` prints each program's results. The oracle makes each call
in a fork, which is the deepest copy that there is.
"""

import contextlib
import os
import pickle
import random
import runpy
import sys
from concurrent.futures import Future
from pathlib import Path

# Floats, on both sides of: a large dict, a container's parts, an item's limit and a large array,
# and an array that the kernel watches.
SIZES = [1, 3, 64, 65, 1000, 1001, 8191, 8192, 8193, 32767, 32768, 40000]

DEFINITIONS = """
import collections, dataclasses, enum, functools, threading, types
import numpy as np

NUMBER, NAME = {0}, "a" * {size0}
ARRAY, OTHER = np.arange({size1}, dtype=float), np.zeros({size2})
TABLE = dict.fromkeys(range({size3} % 2000 + 1), {1}) | {{"inner": [{2}], "array": OTHER}}
ALIAS = TABLE["inner"]
SPACE = types.SimpleNamespace(x={3}, queue=collections.deque([1]), data=bytearray({size4}))

class Mode(enum.Enum):
    LOW = 1, "a"
    HIGH = 2, "b"

    def __init__(self, level, letter):
        self.level = level

class Base:
    scale, listed = {4}, [{5}]

    def __init__(self, n=1):
        self.n, self.values = n, np.ones({size5})

    def push(self, *args):
        self.values[-1] += 1
        self.n += 1
        return self.read(), [touch(it) for it in args]

    def read(self):
        return self.n * self.scale + self.listed[0] + self.values[-1] + NUMBER

class Derived(Base):
    def read(self):
        return super().read() + 1000

@dataclasses.dataclass
class Point:
    x: int
    tags: list = dataclasses.field(default_factory=list)

class Slotted:
    __slots__ = ("x",)

MODEL, SLOTTED, MODE = Derived(2), Slotted(), Mode.LOW
SLOTTED.x = 1

def counter(start):
    def count(*args):
        nonlocal start
        start += 1
        return start, [touch(it) for it in args]
    return count

def helper(inner=ALIAS):
    return inner[0]

def touch(it):
    if isinstance(it, np.ndarray):
        it[-1] += 1
        return it[0], it[-1], len(it)
    if isinstance(it, list):
        it.append(0)
        return len(it), it[0]
    if isinstance(it, dict):
        it[0] += 1
        return it[0]
    if type(it).__name__ == "Point":
        it.tags.append(it.x)
        return list(it.tags)
    return it.push() if hasattr(it, "push") else getattr(it, "level", it)
"""
READS = """NUMBER len(NAME) ARRAY[0] ARRAY[-1] ARRAY.sum() OTHER[-1] TABLE[0] len(TABLE) ALIAS[0]
TABLE['inner'][0] TABLE['array'][-1] SPACE.x list(SPACE.queue) SPACE.data[-1] Base.scale
Derived.scale MODEL.read() SLOTTED.x MODE.level helper() Derived(3).read() Point(1).tags
len(Base.__subclasses__()) getattr(Base,'extra',0)"""
CHANGES = """
@NUMBER = {n}
@NAME = 'b' * {size}
@ARRAY[0] = {n}
@ARRAY[-1] = {n}
@ARRAY[len(@ARRAY) // 2] = {n}
@ARRAY = np.full({size}, {n}.0)
@OTHER[-1] = {n}
@TABLE[0] = {n}
@TABLE[-{n}] = {n}
@TABLE['inner'][0] = {n}
@TABLE['inner'] = [{n}]
@ALIAS[0] = {n}
@ALIAS = [{n}]
@SPACE.x = {n}
@SPACE.queue.append({n})
@SPACE.data[-1] = {n}
@Base.scale = {n}
@Derived.scale = {n}
@Base.listed[0] = {n}
@Base.extra = {n}
@Base.read = lambda self: {n} + self.n
@MODEL.n = {n}
@MODEL.values[-1] = {n}
@MODEL = @Base({n})
@SLOTTED.x = {n}
@MODE = @Mode.HIGH
@helper = lambda: {n}
@helper.__defaults__ = ([{n}],)
"""
# What an initializer sets does not depend on when it runs.
STARTS = "@SPACE.x = 77", "@Base.scale = 78", "@TABLE['own'] = 79", "@SLOTTED.x = 80", "pass"
ARGUMENTS = """{n} {n}.5 'x'*{size} np.float32({n}) np.full({size},{n}.0) [{n}]*{size} {{0:{n}}}
@Point({n}) @Derived({n}) @Mode.HIGH @ARRAY @MODEL buffer"""


class Writer:
    def __init__(self, seed):
        self.chance, self.module = random.Random(seed), f"module{seed}"

    def fill(self, text, homes=("", "m.")):
        chance = self.chance
        text = text.format(n=chance.randint(2, 70), size=chance.choice(SIZES))
        return text.replace("@", chance.choice(homes))

    def define(self, homes):
        chance = self.chance
        sizes = {f"size{n}": chance.choice(SIZES) for n in range(6)}
        lines = [DEFINITIONS.format(*(chance.randint(1, 9) for _ in range(6)), **sizes)]
        for index in range(3):
            reads = [self.read(homes) for _ in range(chance.randint(1, 5))]
            lines += [f"def task{index}(*args):"]
            lines += [f"    return [touch(it) for it in args], {', '.join(reads)}"]
        return lines

    def read(self, homes):
        text, home = self.chance.choice(READS.split()), self.chance.choice(homes)
        outer, bracket, inner = text.partition("(")
        is_wrapped = outer in ("len", "list", "getattr")
        return outer + bracket + home + inner if is_wrapped else home + text

    def argument(self):
        return self.fill(self.chance.choice(ARGUMENTS.split()))

    def function(self):
        task = f"@task{self.chance.randrange(3)}"
        forms = [task, task, f"functools.partial({task}, ARGUMENT)", "@counter({n})"]
        forms += [
            "@Derived({n}).push",
            "@MODEL.push",
            f"(lambda a: lambda *x: {task}(a, *x))(ARGUMENT)",
        ]
        return self.fill(self.chance.choice(forms)).replace("ARGUMENT", self.argument())

    def submission(self):
        chance = self.chance
        if chance.random() < 0.5:
            return f"got.append([pool.submit({self.function()}, {self.argument()})])"
        items = f"[{self.argument()}, {self.argument()}] * {chance.choice([1, 3, 20])}"
        options = chance.choice(["", "", "chunksize=1", "chunksize=3", "chunksize=100"])
        return f"got.append(pool.map({self.function()}, {items}, {options}))"

    def write(self, folder):
        chance = self.chance
        Path(folder, f"{self.module}.py").write_text("\n".join(self.define([""])))
        lines = [f"import {self.module} as m", *self.define(["", "m."])]
        lines += chance.choice([[], [f"from {self.module} import TABLE, MODEL"]])
        lines += ["def start():", "    " + self.fill(chance.choice(STARTS))]
        lines += [f"got, buffer = [], np.zeros({chance.choice(SIZES)})"]
        lines += [f"with make_pool({chance.choice(['start', 'None'])}) as pool:"]
        for turn in range(25):
            changes = chance.choices(CHANGES.strip().splitlines(), k=chance.choice([0, 1, 1, 3]))
            lines += [f"    {it}" for it in (*map(self.fill, changes), self.submission())]
            lines += [f"    buffer[:] = {turn}"]
        lines += ["    got = [[pool.value(it) for it in each] for each in got]"]
        (path := Path(folder, f"script{self.module}.py")).write_text("\n".join(lines))
        return path


class Serial(contextlib.nullcontext):
    """The base of the pools that make one call at a time."""

    def __init__(self, initializer):
        super().__init__(self)
        self.initializer = initializer

    def map(self, fn, items, chunksize=None):
        return [self.submit(fn, item) for item in items]

    def value(self, it):
        return it


class Oracle(Serial):
    def submit(self, fn, item):
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            try:
                self.initializer and self.initializer()
                with open(writing, "wb") as file:
                    pickle.dump(fn(item), file)
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading, "rb") as file:
            value = pickle.load(file)
        os.waitpid(pid, 0)
        return value


def make_executor(initializer):
    import dpm

    pool = dpm.Executor(2, initializer=initializer)
    pool.value = lambda it: it.result() if isinstance(it, Future) else it
    return pool


if __name__ == "__main__":
    way, *seeds = sys.argv[1:]
    sys.path.insert(0, os.getcwd())
    make_pool = {"oracle": Oracle, "executor": make_executor}[way]
    for seed in seeds:
        script = Writer(int(seed)).write(".")
        for each in runpy.run_path(str(script), {"make_pool": make_pool}, "__main__")["got"]:
            print(seed, each)
