"""A small library that hides its state, owns its loop, and has restart files."""

import mmap
import os

import numpy as np

CELLS = 11


class BlackBox:
    """Each member holds some cells and the time, in memory that no fingerprint sees."""

    def __init__(self, comm):
        self.comm, self._memory = comm, mmap.mmap(-1, 8 * (CELLS + 1))

    @property
    def _words(self):
        return np.frombuffer(self._memory, np.int64)

    @property
    def _own(self):
        return np.arange(self.comm.rank, CELLS, self.comm.size)

    @property
    def time(self):
        return int(self._words[-1])

    def reset(self):
        self._words[:] = 0

    def total(self):
        return self.comm.allreduce(int(self._words[self._own].sum()))

    def advance(self):
        own = self._own
        self._words[own] = (self._words[own] * 31 + own + self.total()) % 1_000_003
        self._words[-1] += 1

    def run(self, until, should_stop):
        """It swallows its callback's errors, as LAMMPS does."""
        while self.time < until:
            self.advance()
            try:
                if should_stop():
                    return
            except BaseException:
                os._exit(9)

    def save(self, folder):
        """Each member writes a file of its own."""
        (folder / "ranks").mkdir(exist_ok=True)
        np.save(folder / f"ranks/{self.comm.rank}.npy", [self._own, self._words[self._own]])
        if self.comm.rank == 0:
            (folder / "time").write_text(str(self.time))

    def load(self, folder):
        self._words[-1] = int((folder / "time").read_text())
        for path in folder.glob("ranks/*"):
            cells, values = np.load(path)
            self._words[cells] = values


def answer(steps):
    cells = np.zeros(CELLS, np.int64)
    for _ in range(steps):
        cells = (cells * 31 + np.arange(CELLS) + cells.sum()) % 1_000_003
    return int(cells.sum())


class Count:
    def __init__(self):
        self.calls = 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def solve(world, steps, each_step=None):
    """Use all the ways to keep a library's state. With steps=None, go on until a file `end`."""
    box, count, odd = BlackBox(world.comm), Count(), Count()
    world.keep_files("box", box.save, box.load)
    world.keep("count", count)
    world.keep("odd", save=odd.state_dict, load=odd.load_state_dict)

    def has_ended():
        return box.time >= steps if steps else world.comm.bcast(os.access("end", os.F_OK))

    def should_stop():
        count.calls += 1
        odd.calls += box.time % 2
        if each_step:
            each_step(world, box.time)
        return has_ended() or world.due()

    for _ in world.steps():
        box.run(steps or 2**62, should_stop)
        if has_ended():
            break
    is_right = (box.total(), count.calls) == (answer(box.time), box.time)
    return is_right and odd.calls == (box.time + 1) // 2, box.time
