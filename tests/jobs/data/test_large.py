import pytest

# Each of these needs about 8 GiB of memory.
PROLOGUE = """
    import dpm
    import numpy as np

    WIDTH = 2**31 + 1000
    PLACES = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, WIDTH - 1]
"""
MOVE = """
    def fn(world):
        u = world.array("u", (2, WIDTH), "u1")
        if world.generation == 0:
            u.local[:, PLACES] = np.arange(12).reshape(2, 6)
        list(world.steps(2))
        return world.comm.gather(u.local[0, PLACES].tolist()), world.history[0].bytes_moved

    if outcome := dpm.run(fn, size=1, schedule={1: 2}):
        print(outcome == ([[*range(6)], [*range(6, 12)]], WIDTH))
"""
HALO = """
    def fn(world):
        u = world.array("u", (1, WIDTH), "u1", halo=1, periodic=True)
        u.local[:, PLACES] = range(1, 7)
        u.update_halo()
        return u.padded[:, PLACES].tolist()

    if outcome := dpm.run(fn, size=1):
        print(outcome == [[*range(1, 7)]] * 3)
"""
STRIDED = """
    # Rank 1 gets all but the first column: four rows of 512 MiB and more, which lie apart.
    COLUMNS, MARKED = WIDTH // 4 + 1, np.array([1, 2**18, 2**18 + 1, 2**29, WIDTH // 4])
    MARKS = np.arange(1, 21).reshape(4, 5)

    def fn(world):
        columns = slice(1, None) if world.rank else slice(0, 1 if world.size > 1 else None)
        u = world.array("u", (4, COLUMNS), "u1", box=(slice(None), columns))
        if world.generation == 0:
            u.local[:, MARKED] = MARKS
        list(world.steps(2))
        found = world.rank and (u.local[:, MARKED - 1].tolist(), np.count_nonzero(u.local))
        return world.comm.bcast(found, root=1), world.history[0].bytes_moved

    if outcome := dpm.run(fn, size=1, schedule={1: 2}):
        print(outcome == ((MARKS.tolist(), MARKS.size), WIDTH))
"""
EXCHANGE = """
    from mpi4py import MPI

    rank, sent = MPI.COMM_WORLD.rank, np.zeros(WIDTH, "u1")
    sent[PLACES] = range(1, 7)
    arrived = [array[PLACES].tolist() for array in dpm.exchange({} if rank else {1: sent}).values()]
    with dpm.Exchanger() as plan:
        if rank == 0:
            plan.sends.resize(1, WIDTH)
            plan.sends.buffer(1)[PLACES] = range(1, 7)
        plan.receives.discover()
        plan.start()
        plan.wait()
        if rank == 1:
            print([*arrived, plan.receives.buffer(0)[PLACES].tolist()] == [[*range(1, 7)]] * 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", [MOVE, HALO, EXCHANGE], ids=["move", "halo", "exchange"])
def test_a_row_above_2_gib(launcher, script):
    assert launcher.python(PROLOGUE + script).stdout == "True\n"


@pytest.mark.slow
def test_a_strided_piece_above_2_gib(launcher):
    assert launcher.python(PROLOGUE + STRIDED).stdout == "True\n"
