"""dpm.Executor beside the best of the pools for one host, each used as an expert would use it."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

WORKERS, TURNS, REPEATS = 2, 3, 3
PEERS = ["Pool", "loky", "ProcessPoolExecutor"]
TABLE = np.ones(12_500_000)
TARGETS = {
    "map over dataclasses": 0.5,
    "map over NumPy scalars": 0.5,
    "map over ints": 0.8,
    "map over dicts": 0.8,
    "map over small DataFrames": 0.8,
    "submit of 1 MB arrays": 0.8,
    "submit of fresh closures": 0.8,
    "a trivial task by submit": 0.5,
    "a round trip that reads a 100 MB global": 1,
}
FIRST_RESULT = """
import time, numpy
started = time.perf_counter()
if __name__ == "__main__":
    {}
    with pool:
        pool.submit(abs, -1).result()
        print(time.perf_counter() - started)
"""
FORKSERVER = (
    "import concurrent.futures as cf, multiprocessing as mp; "
    "pool = cf.ProcessPoolExecutor(2, mp.get_context('forkserver'))"
)
IMPORTS = """
import time
{}
started = time.perf_counter()
for n in range({}):
    __import__(f"own{{n}}")
print(time.perf_counter() - started)
"""
MODULE = "LIMITS = {'low': 1, 'high': [2, 3]}\nclass Model:\n    rate = 1\n" + "".join(
    f"VALUE{n} = {n}\ndef f{n}(x):\n    return x + VALUE{n}\n" for n in range(10)
)


@dataclasses.dataclass
class Case:
    index: int
    rate: float
    name: str


def echo(value: Any) -> Any:
    return value


def first_of(array: Any) -> float:
    return float(array[0])


def look_up(index: int) -> float:
    return float(TABLE[index])


def make_closure(n: int) -> Callable[[], int]:
    return lambda: n


@contextlib.contextmanager
def open_pool(name: str) -> Iterator[tuple[Callable[..., Any], Callable[..., Callable[[], Any]]]]:
    """Give a map, and a submit that returns what waits for the result."""
    if name == "Pool":
        with multiprocessing.get_context("fork").Pool(WORKERS) as plain:
            yield plain.map, lambda fn, *args: plain.apply_async(fn, args).get
        return
    if name == "dpm":
        import dpm

        pool: Any = dpm.Executor(WORKERS)
    elif name == "loky":
        import loky

        pool = loky.get_reusable_executor(WORKERS)
    else:
        pool = ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork"))

    def by_map(fn: Any, items: list[Any]) -> list[Any]:
        chunks = {} if name == "dpm" else {"chunksize": max(len(items) // (4 * WORKERS), 1)}
        return list(pool.map(fn, items, **chunks))

    with pool:
        yield by_map, lambda fn, *args: pool.submit(fn, *args).result


def measure(name: str) -> dict[str, list[float]]:
    """Return the seconds for each call."""
    import pandas as pd

    def mapping(items: list[Any]) -> tuple[int, Callable[[], object]]:
        return len(items), lambda: by_map(echo, items)

    def submitting(count: int, call: Callable[[int], Any]) -> tuple[int, Callable[[], object]]:
        return count, lambda: [wait() for wait in [submit(*call(n)) for n in range(count)]]

    arrays = [np.full(125_000, float(n)) for n in range(200)]
    works = [
        mapping([Case(n, n / 3, f"case {n}") for n in range(100_000)]),
        mapping(list(np.linspace(0, 1, 100_000))),
        mapping(list(range(1_000_000))),
        mapping([{"index": n, "rate": n / 3, "name": f"case {n}"} for n in range(200_000)]),
        mapping([pd.DataFrame({"a": range(n, n + 10), "b": 1.5}) for n in range(2000)]),
        submitting(200, lambda n: (first_of, arrays[n])),
        submitting(2000, lambda n: (make_closure(n),)),
        submitting(5000, lambda n: (echo, n)),
        (500, lambda: [submit(look_up, n)() for n in range(500)]),
    ]
    figures: dict[str, list[float]] = {}
    with open_pool(name) as (by_map, submit):
        for title, (count, work) in zip(TARGETS, works, strict=True):
            # Only loky can send a closure, and it would send the global with each task.
            if name == "dpm" or (
                "closures" not in title if name != "loky" else "MB global" not in title
            ):
                for _ in range(REPEATS + 1):
                    started = time.perf_counter()
                    work()
                    figures.setdefault(title, []).append((time.perf_counter() - started) / count)
    return {title: samples[1:] for title, samples in figures.items()}


def run_apart(folder: str, *words: str) -> Any:
    environment = os.environ | {"DPM_DIR": folder, "PYTHONPYCACHEPREFIX": folder}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return json.loads(
        subprocess.check_output([sys.executable, *words], env=environment, cwd=folder)
    )


def time_scripts(folder: str, *scripts: str) -> list[list[float]]:
    """The first turn compiles."""
    for index, script in enumerate(scripts):
        Path(folder, f"script{index}.py").write_text(script)
    turns = [[run_apart(folder, f"script{n}.py") for n in range(len(scripts))] for _ in range(10)]
    return [list(samples) for samples in zip(*turns[1:], strict=True)]


def main() -> None:
    from harness import report

    with tempfile.TemporaryDirectory() as folder:
        figures: dict[tuple[str, str], list[float]] = {}
        for name in ["dpm", *PEERS] * TURNS:
            for title, samples in run_apart(folder, os.path.abspath(__file__), name).items():
                figures.setdefault((name, title), []).extend(samples)
        for title, most in TARGETS.items():
            able = (name for name in PEERS if (name, title) in figures)
            best = min(able, key=lambda name: statistics.median(figures[name, title]))
            report(title, figures["dpm", title], best, figures[best, title], most)
        starts = "import dpm; pool = dpm.Executor(2)", FORKSERVER
        ours, theirs = time_scripts(folder, *map(FIRST_RESULT.format, starts))
        report("the first result", ours, "a forkserver pool", theirs, 1)
        for n in range(800):
            Path(folder, f"own{n}.py").write_text(MODULE)
        cases = ("import dpm", 200), ("", 200), ("import dpm", 800)
        ours, theirs, more = time_scripts(folder, *(IMPORTS.format(*it) for it in cases))
        report("200 imports of one's own modules", ours, "without dpm", theirs, 2)
        report("800 such imports", more, "200", ours, 4.4)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]))) if sys.argv[1:] else main()
