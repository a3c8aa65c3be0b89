"""Newcomers and a cluster's members compute as the script would, or are refused by name."""

import os
import sys

import pytest
from support import DPM

SOLVER = """
    import enum

    class Mode(enum.Enum):
        A, B = 1, 2

    DT, OPTIONS, _mode = 1, {"order": 1}, Mode.A

    def set_mode(mode):
        global _mode
        _mode = mode

    def step():
        return DT * OPTIONS["order"] * _mode.value
"""
# Each has a module, the script's top level, and what `value()` must be on every member.
CASES = {
    "set above import dpm": (
        "import numpy, os; RATES = numpy.ones(2); DT = float(os.getenv('DT', 1))",
        "import params; params.RATES *= 2; params.DT = 3\n"
        "value = lambda: params.RATES[1] * params.DT",
        6,
    ),
    "large plain containers that have several names": (
        "TABLE = {n: n for n in range(9000)}",
        "import dpm, params; params.TABLE[5] = 1; row = [0.5] * 9000\n"
        "a, b = [row, row, params.TABLE], {'row': row}\n"
        "value = lambda: (a[0] is a[1] is b['row'] is row) + (a[2] is params.TABLE) + a[2][5]",
        3,
    ),
    "an object with a lock": (
        "import threading\nclass Model:\n def __init__(self, rate):\n"
        "  self.rate, self.lock = rate, threading.Lock()\nMODEL = Model(1)",
        "import dpm, params; params.MODEL = params.Model(2)\nvalue = lambda: params.MODEL.rate",
        2,
    ),
    "a private map of a file": (
        "import numpy; HEIGHT = numpy.memmap('h', float, 'c')",
        "import dpm, numpy; numpy.ones(2).tofile('h')\n"
        "import params; params.HEIGHT *= 1000\nvalue = lambda: params.HEIGHT[1]",
        1000,
    ),
    "a file that the import has read is edited": (
        "import os; N = int(open(os.getenv('NONE', 'n.txt')).read())",
        "import dpm, pathlib; n = pathlib.Path('n.txt'); n.write_text('4'); import params\n"
        "n.write_text('5')\nvalue = lambda: params.N",
        4,
    ),
    "views and a library's objects in a module": (
        "import decimal, numpy\nfrom os import environ\nWORK = numpy.zeros(4); INNER = WORK[1:]\n"
        "CONTEXT = decimal.getcontext()\ndef f():\n"
        " WORK[:], CONTEXT.prec, environ['N'] = 1, 5, '7'\n"
        " return INNER.sum() * decimal.getcontext().prec * int(__import__('os').getenv('N'))",
        "import dpm\nfrom params import f as value",
        105,
    ),
    "a library's constant is replaced, not overwritten": (
        "import ipaddress; LOW = ipaddress.ip_network('10.0.0.0/30'); NET = LOW",
        "import ipaddress, params; params.LOW = ipaddress.ip_network('10.0.0.0/29')\n"
        "value = lambda: 10 * params.LOW.num_addresses + params.NET.num_addresses",
        84,
    ),
    "a value that only a large package reads": (
        "",
        "import dpm, scipy.constants as c; c.physical_constants['own'] = 5, '', 0\n"
        "value = lambda: c.value('own')",
        5,
    ),
    "an alias made above import dpm": (
        "import numpy; A, B = numpy.zeros(2), numpy.zeros(2)\ndef f():\n B[0] = 4\n return A[0]",
        "import params\nparams.A = params.B\nimport dpm\nvalue = params.f",
        4,
    ),
    "a large package": (
        "",
        "import dpm, scipy.constants; scipy.constants.G = 1\nvalue = lambda: scipy.constants.G",
        1,
    ),
    "an installed package's own functions read what was set": (
        "",
        "import sys; sys.path.append('site-packages'); import dpm, solver\n"
        "solver.DT = 3; solver.OPTIONS['order'] = 5; solver.set_mode(solver.Mode.B)\n"
        "value = lambda: solver.step()",
        30,
    ),
}
JOB = """
import dpm
def fn(world):
    list(world.steps(2))
    return world.comm.gather(int(value()))
"""
ENDINGS = {
    "run": "print(dpm.run(fn, schedule={1: 2}))",
    "cluster": "with dpm.Cluster(1) as cluster:\n    print(cluster.run(fn, schedule={1: 2}))",
}


@pytest.mark.parametrize("way", ENDINGS)
@pytest.mark.parametrize("name", CASES)
def test_each_member_has_the_scripts_value(launcher, name, way):
    module, top, right = CASES[name]
    launcher.write(module, "params.py")
    launcher.write(SOLVER, "site-packages/solver.py")
    assert launcher.python(top + JOB + ENDINGS[way], n=None).stdout == f"{[right] * 2}\n"


@pytest.mark.parametrize(
    ("module", "top", "words"),
    [
        ("LOG = None", "params.LOG = open('log', 'w')", "params.LOG cannot be sent"),
        ("import numpy; LOG = numpy.random.random(1 << 21)", "", "params.LOG cannot be sent"),
        ("import numpy; LOG = numpy.memmap('log', 'u1', 'w+', shape=9)", "", "would empty log"),
    ],
)
def test_a_newcomer_that_would_differ_is_not_admitted(launcher, module, top, words):
    launcher.write(module, "params.py")
    script = f"import dpm, params\n{top}\nvalue = lambda: params.LOG is None{JOB}{ENDINGS['run']}"
    said = launcher.python(script, n=None, status=1).stderr
    assert "SpawnError" in said and words in said


def test_what_cannot_be_sent_is_refused_if_it_was_set_above_import_dpm(launcher):
    launcher.write("LOG = open('a', 'a')", "params.py")
    top = "import params\nparams.LOG = open('b', 'a')\nvalue = lambda: params.LOG.name == 'b'"
    said = launcher.python(top + JOB + ENDINGS["run"], n=None, status=1).stderr
    assert "params.LOG cannot be sent" in said


@pytest.mark.parametrize("n", [1, 2])
def test_a_module_that_only_the_function_imports_may_be_edited(launcher, n):
    launcher.write("def heat():\n    return 1", "forcing.py")
    script = """
        import pathlib, dpm

        def fn(world):
            import forcing

            u = world.array("u", 4, int)
            for step in world.steps(4):
                if step == 1:
                    pathlib.Path("forcing.py").write_text("def heat():\\n    return 100")
                u.local += forcing.heat()
            return u.gather()

        if (found := dpm.run(fn, size=1, schedule={2: 2})) is not None:
            print(found)
    """
    assert launcher.python(script, n=n).stdout == "[4 4 4 4]\n"


def test_a_newcomers_writes_reach_the_scripts_memory_map(launcher):
    script = """
        import dpm, numpy as np
        frames = np.lib.format.open_memmap("frames.npy", "w+", int, (4,))

        def record(world):
            for step in world.steps(4):
                if step % world.size == world.rank:
                    frames[step] = step + 1
            world.comm.Barrier()

        dpm.run(record, schedule={1: 2})
        print(np.load("frames.npy"))
    """
    assert launcher.python(script, n=None).stdout == "[1 2 3 4]\n"


def test_a_cluster_follows_its_callers_directory_and_spares_what_a_cell_has_set(launcher):
    launcher.write("GRID = None", "params.py")
    script = """
        import os, dpm
        with dpm.Cluster(1) as cluster:
            cluster.execute("import params; params.GRID = 5")
            import params
            os.mkdir("case"), os.chdir("case")
            os.environ["CASE"] = "2"
            look = lambda world: (os.path.basename(os.getcwd()), os.getenv("CASE"), params.GRID)
            print(cluster.run(look))
    """
    assert launcher.python(script, n=None).stdout == "('case', '2', 5)\n"


def test_the_sets_of_a_job_that_dpm_launches_have_one_order(launcher):
    script = """
        import dpm
        SPECIES = {f"C{n}" for n in range(40)}
        SPECIES -= {f"C{n}" for n in range(0, 40, 3)}

        def fn(world):
            list(world.steps(2))
            orders = world.comm.allgather((*SPECIES, *(it for it in {"a", "b", "c", "d", "e"})))
            return len(set(orders)), all(it in SPECIES for it in orders[0][:26]), "C0" in SPECIES

        print(dpm.run(fn, schedule={1: 3}))
    """
    done = launcher.run([*DPM, "run", launcher.write(script)], n=None)
    assert done.stdout == "(1, True, False)\n"


THREADS = """
    import sys, dpm, numpy, threadpoolctl

    def threads(world=None):
        return threadpoolctl.threadpool_info()[0]["num_threads"]

    def fn(world):
        list(world.steps(2))
        return world.comm.gather(threads())

    n = int(sys.argv[2])
    if sys.argv[1] == "executor":
        with dpm.Executor(1) as pool:
            first = pool.submit(threads).result()
            pool.resize(n)
            print([first, *set(pool.map(threads, range(9)))])
    elif sys.argv[1] == "cluster":
        with dpm.Cluster(n) as cluster:
            print(cluster.run(fn)[:2])
    else:
        print(dpm.run(fn, schedule={1: n})[:2])
"""


@pytest.mark.parametrize("way", ["executor", "cluster", "run"])
@pytest.mark.parametrize("chosen", [None, 2])
def test_processes_share_the_cores_unless_the_user_has_chosen(launcher, monkeypatch, way, chosen):
    for name in [it for it in os.environ if it.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    cores = min(len(os.sched_getaffinity(0)), 2)
    pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
    # dpm counts its parent's cores too, so that is pinned as well.
    words = [
        *pinned,
        "sh",
        "-c",
        '"$@"; exit',
        "sh",
        sys.executable,
        launcher.write(THREADS),
        way,
        2,
    ]
    done = launcher.run(words, n=None, env=chosen and {"OMP_NUM_THREADS": str(chosen)})
    assert done.stdout == f"{[cores] * 2 if chosen else [1 if way == 'cluster' else cores, 1]}\n"


def test_a_small_library_may_hold_the_launchs_communicator_and_a_c_library(launcher):
    library = """
        from ctypes import pythonapi
        from mpi4py import MPI

        comm = MPI.COMM_WORLD

        def count(given=None):
            return (given or comm).allreduce(pythonapi.Py_IsInitialized())
    """
    launcher.write(library, "site-packages/small.py")
    script = """
        import sys; sys.path.append("site-packages")
        import dpm, small

        def main(world):
            for _ in world.steps(2):
                pass
            return small.count(world.comm)

        print(dpm.run(main, schedule={1: 2}))
    """
    assert launcher.python(script, n=1).stdout == "2\n"
