"""Output files that a C library keeps open, here the C library itself."""

import ctypes

import dpm
import numpy as np
import pytest
from mpi4py import MPI

SCHEDULE = {3: 1, 5: MPI.COMM_WORLD.size}


class Log:
    def __init__(self, path, mode):
        self.libc = ctypes.CDLL(None)
        self.libc.fopen.restype = ctypes.c_void_p
        self.file = ctypes.c_void_p(self.libc.fopen(bytes(path), mode))

    def write(self, number):
        self.libc.fprintf(self.file, b"%d ", number)
        self.libc.fflush(self.file)

    def close(self):
        self.libc.fclose(self.file)


@pytest.mark.parametrize("mode", [b"w", b"a"])
def test_it_is_refused_before_a_rehearsal_opens_the_file_again(folder, mode):
    def fn(world):
        log = world.own(Log(folder / f"log{world.rank}", mode))
        world.array("u", 4).local.sum()  # which calls for a rehearsal
        for step in world.steps(8):
            log.write(step)

    with pytest.raises(dpm.UsageError, match=r"a library holds \S*log0 open for writing"):
        dpm.run(fn, checkpoint=folder / "saved", checkpoint_every=4)
    assert (folder / "log0").read_text() == "0 "
    dpm.run(fn)
    assert (folder / "log0").read_text().endswith("0 1 2 3 4 5 6 7 ")


@pytest.mark.parametrize("way", ["cached", "scratch"])
def test_it_may_be_the_process_s_own_or_not_matter(folder, way):
    def fn(world):
        path = folder / f"log{world.id}"
        if way == "scratch":
            world.scratch(folder)
            log = world.own(Log(path, b"a"))
        else:
            log = world.cached("log", lambda: Log(path, b"w"))
        for step in world.steps(8):
            log.write(step)

    dpm.run(fn, schedule=SCHEDULE)
    assert (folder / "log0").read_text() == "0 1 2 3 4 5 6 7 "


def test_a_file_of_mpi_io_is_written_in_place(folder):
    def fn(world):
        mode = MPI.MODE_WRONLY | MPI.MODE_CREATE
        file = world.own(MPI.File.Open(world.comm, str(folder / "steps"), mode))
        for step in world.steps(8):
            file.Write_at(8 * step, np.array([step]))

    dpm.run(fn, schedule=SCHEDULE)
    MPI.COMM_WORLD.Barrier()
    assert np.fromfile(folder / "steps", int).tolist() == [*range(8)]
