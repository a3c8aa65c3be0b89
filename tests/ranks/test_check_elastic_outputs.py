"""check_elastic compares results element by element, and the files that the function writes."""

import ctypes
import dataclasses
import logging
import os
import shutil
import tempfile
from pathlib import Path

import dpm
import numpy as np
import pytest
from dpm.testing import check_elastic
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


@dataclasses.dataclass
class Star:
    values: np.ndarray


FORMS = {
    "array": np.array,
    "list": list,
    "record": lambda it: np.array([(it,)], [("values", float, len(it))]),
    "object": lambda it: {"star": Star(np.array(it))},
    "masked": np.ma.array,
    "complex": lambda it: np.array(it) * 1j,
}


@pytest.mark.parametrize(
    ("form", "large", "small"),
    [*((form, 2e30, 0.1) for form in FORMS), ("array", 1e10, 0.1), ("array", 1e15, 0.1)],
)
def test_a_large_element_does_not_hide_a_small_one(form, large, small):
    def fn(world):
        list(world.steps(2))
        return FORMS[form]([large, large, small * world.generation])

    with pytest.raises(AssertionError, match=r"the result\S*\[(0, )?2\] is 0\S* at a fixed size"):
        check_elastic(fn)


pytestmark = pytest.mark.skipif(
    MPI.COMM_WORLD.size != 2, reason="results are compared alike on any number of ranks"
)


def sum_with_cancellation(world, scale):
    """Most of the elements are zero but for rounding, which depends on the size."""
    terms = np.random.default_rng(1).normal(size=(60, 8)) * scale
    terms[:, 2:] -= terms[:, 2:].mean(axis=0)
    list(world.steps(2))
    order = np.random.default_rng(world.generation).permutation(60)
    return world.comm.allreduce(terms[order][world.rank :: world.size].sum(axis=0)).tolist()


@pytest.mark.parametrize(("form", "scale"), [*((form, 1) for form in FORMS), ("array", 1e-20)])
def test_what_cancellation_leaves_may_differ(form, scale):
    check_elastic(lambda world: FORMS[form](sum_with_cancellation(world, scale)))


def test_a_lone_float_near_zero_needs_atol():
    def fn(world):
        return sum_with_cancellation(world, 1)[-1]

    with pytest.raises(AssertionError, match="at a fixed size"):
        check_elastic(fn)
    check_elastic(fn, atol=1e-12)


def test_what_cancellation_leaves_of_huge_terms_needs_atol():
    with pytest.raises(AssertionError, match="pass atol"):
        check_elastic(sum_with_cancellation, 1e30)
    check_elastic(sum_with_cancellation, 1e30, atol=1e18)


def test_a_forgotten_counter_beside_a_mass_is_found():
    def fn(world):
        world.scratch("collisions")
        collisions = 0
        for _ in world.steps(20):
            collisions += 1
        return np.array([2e30, collisions])

    with pytest.raises(AssertionError, match=r"the result\[1\] is 20.0 at a fixed size"):
        check_elastic(fn)


def test_a_numbering_by_rank_is_named():
    def fn(world):
        s = world.state(ids=[])
        for _ in world.steps(4):
            s.ids += world.comm.allreduce([*range(world.rank, 12, world.size)])
        return {"ids": np.array(s.ids)}

    with pytest.raises(AssertionError, match=r"another order.*numbering that depends on the size"):
        check_elastic(fn)


@pytest.fixture
def folders(shared_tmp_path, monkeypatch):
    """The working directory and another, whose files must be the same after the test."""

    def read():
        return {it: it.is_file() and it.read_text() for it in shared_tmp_path.rglob("*")}

    here, there = shared_tmp_path / "here", shared_tmp_path / "there"
    for folder in (here, there) if WORLD.rank == 0 else ():
        (folder / "old").mkdir(parents=True)
        for name in ("out.txt", "old/input.txt"):
            (folder / name).write_text("the user's\n")
    WORLD.Barrier()
    monkeypatch.chdir(here)
    before = read()
    yield here, there
    WORLD.Barrier()
    assert {it: text for it, text in read().items() if it.suffix != ".log"} == before
    assert Path.cwd() == here


def append_by_python(path, text):
    with open(path, "a") as file:
        file.write(text)


def append_by_c(path, text):
    libc = ctypes.CDLL(None)
    descriptor = libc.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    libc.write(descriptor, text.encode(), len(text))
    libc.close(descriptor)


@pytest.mark.parametrize("name", ["out.txt", "old/new.txt", "../new.txt", "{}/out.txt"])
def test_files_are_compared_and_each_trial_starts_from_the_same(folders, name):
    def fn(world, path, is_right):
        list(world.steps(2))
        if world.rank == world.size - 1:
            append_by_python(path, f"changes {0 if is_right else world.generation}\n")

    path = name.format(folders[1])
    check_elastic(fn, path, True)
    with pytest.raises(AssertionError, match=r"of the file .*txt' is 'changes 0' at a fixed size"):
        check_elastic(fn, path, False)


@pytest.mark.parametrize("way", ["relative", "file", "folder"])
def test_what_a_c_library_writes_is_compared_but_stays(shared_tmp_path, monkeypatch, way):
    def fn(world, path, is_right):
        list(world.steps(2))
        if world.rank == 0:
            text = f"changes {0 if is_right else world.generation}\n"
            append_by_c(path / "out.txt" if way == "folder" else path, text)

    if way == "relative":
        monkeypatch.chdir(shared_tmp_path)
    paths = {"relative": "out.txt", "file": shared_tmp_path / "out.txt", "folder": shared_tmp_path}
    path = paths[way]
    check_elastic(fn, path, True)
    with pytest.raises(AssertionError, match=r"out.txt' is 'changes 0' at a fixed size"):
        check_elastic(fn, path, False)
    assert (shared_tmp_path / "out.txt").exists()


def test_a_cache_that_a_library_fills_once_is_left_alone(shared_tmp_path):
    def fn(world):
        if world.rank == 0 and not (cache := shared_tmp_path / ".cache").exists():
            cache.mkdir()
            (cache / "fonts").touch()
        list(world.steps(2))
        return 1

    check_elastic(fn)
    assert (shared_tmp_path / ".cache/fonts").exists()


def test_dpms_own_folder_is_no_output(shared_tmp_path, monkeypatch):
    def fn(world):
        list(world.steps(2))
        if world.rank == 0:
            (shared_tmp_path / "names").mkdir(exist_ok=True)
            (shared_tmp_path / "names/job.ended").write_text(str(world.size))
        return 1

    monkeypatch.chdir(shared_tmp_path)
    with pytest.raises(AssertionError, match=r"job\.ended"):
        check_elastic(fn)
    monkeypatch.setenv("DPM_DIR", "names")
    check_elastic(fn)


@pytest.mark.parametrize("folder", [".", "../there"])
def test_what_the_function_removes_or_renames_comes_back(folders, folder):
    def fn(world):
        list(world.steps(2))
        if world.rank == 0:
            assert Path(folder, "old/input.txt").read_text() == "the user's\n"
            os.rename(f"{folder}/old", f"{folder}/older")
            os.makedirs(f"{folder}/new/inner")
            os.replace(f"{folder}/out.txt", f"{folder}/new/inner/out.txt")
            shutil.rmtree(f"{folder}/older")

    check_elastic(fn)


def test_a_file_that_is_emptied_at_each_entry_is_found(folders):
    def fn(world):
        with open("out.txt" if world.rank == 0 else os.devnull, "w") as file:
            for step in world.steps(4):
                print(step, file=file)

    with pytest.raises((AssertionError, dpm.Error), match=r"out\.txt"):
        check_elastic(fn)


def test_floats_in_files_get_the_tolerance(folders):
    def fn(world):
        values = np.array(sum_with_cancellation(world, 1))
        if world.rank == 0:
            np.savetxt("values.txt", values)
            np.savetxt("values.csv.gz", values[None], "%12g", ",")
            np.save("values.npy", values)
            np.savez("values.npz", values=values)

    check_elastic(fn)


def test_logs_temporary_files_and_ignored_files_may_differ(folders):
    def fn(world):
        handler = logging.FileHandler("run.log")
        handler.emit(logging.makeLogRecord({"msg": f"changes {world.generation}"}))
        handler.close()
        list(world.steps(2))
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "work").write_text(str(world.size))
        Path(f"time-{world.rank}.txt").write_text(str(world.generation))
        return 1

    check_elastic(fn, ignore_files="time-*")
    assert "changes 1" in Path("run.log").read_text()


def test_the_files_are_put_back_after_an_error(folders):
    def fn(world):
        append_by_python("../there/out.txt", "more\n")
        raise KeyError("early")

    with pytest.raises(dpm.MemberError, match="early"):
        check_elastic(fn)
