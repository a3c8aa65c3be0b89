"""What the function reads from files, the command line and the environment, through changes."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import dpm
import numpy as np
import pytest
from mpi4py import MPI
from support import on_first

GROW = {"size": 1, "schedule": {4: max(MPI.COMM_WORLD.size, 2)}, "result": "all"}
SAVES = {"checkpoint": "saved", "checkpoint_every": 3, "result": "all"}


@pytest.fixture(autouse=True)
def within(folder, monkeypatch):
    monkeypatch.chdir(folder)


def write(name, text):
    on_first(lambda: Path(name).write_text(text))


def edit_from_outside(name, text):
    assert os.system(f"printf {text} > {name}") == 0


def add_up(world, rate, edit_at=None):
    s = world.state(total=0)
    for step in world.steps(8):
        s.total += rate
        if step == edit_at and world.rank == 0:
            edit_from_outside("rate", "3")
        world.comm.Barrier()
    return s.total


def reads_at_each_entry(world, edit_at=None):
    return add_up(world, json.loads(Path("rate").read_text()), edit_at)


def reads_once(world, edit_at=None):
    return add_up(world, world.once("rate", lambda: int(np.loadtxt("rate"))), edit_at)


def reads_a_copy(world, edit_at=None):
    shutil.copy("rate", copy := f"copy{world.rank}")
    return add_up(world, int(Path(copy).read_text()), edit_at)


def reads_in_init(world, edit_at=None):
    u = world.array("u", (4,), init=lambda a, b: np.full(b - a, np.loadtxt("rate")))
    return add_up(world, 1, edit_at) * world.comm.allreduce(u.local.sum()) / 4


@pytest.mark.parametrize("fn", [reads_at_each_entry, reads_once, reads_in_init, reads_a_copy])
def test_a_sweep_by_a_parameter_file_does_not_resume_from_another_run(fn):
    write("rate", "2")
    assert dpm.run(fn, **SAVES) == 16
    write("rate", "3")
    with pytest.raises(dpm.UsageError, match="does not fit this run: the file rate differs"):
        dpm.run(fn, **SAVES)
    write("rate", "2")
    assert dpm.run(fn, **SAVES) == 16


def test_an_edited_file_is_taken_up_on_request():
    write("rate", "2")
    dpm.run(reads_at_each_entry, **SAVES)
    write("rate", "3")
    assert dpm.run(reads_at_each_entry, resume="changed", **SAVES) == 6 * 2 + 2 * 3


def test_a_large_file_counts_by_its_size_and_date():
    def fn(world):
        return add_up(world, int(np.load("large.npy", mmap_mode="r")[-1]))

    def make(rate, date):
        np.save("large.npy", np.full(5 << 20, rate))
        os.utime("large.npy", (date, date))

    on_first(lambda: make(2.0, 1000.25))
    assert dpm.run(fn, **SAVES) == dpm.run(fn, **SAVES) == 16
    on_first(lambda: make(3.0, 1000.75))
    with pytest.raises(dpm.UsageError, match=r"the file large\.npy differs"):
        dpm.run(fn, **SAVES)


def test_the_last_of_many_files_counts_too():
    def fn(world, edit_at=None):
        parts = sum(int(Path(f"part{i}").read_text()) for i in range(1000))
        return add_up(world, parts + int(Path("rate").read_text()), edit_at)

    on_first(lambda: [Path(f"part{i}").write_text("0") for i in range(1000)])
    write("rate", "2")
    assert dpm.run(fn, **SAVES) == 16
    with pytest.raises(dpm.UsageError, match="would read rate again"):
        dpm.run(fn, 2, **GROW)
    with pytest.raises(dpm.UsageError, match="the file rate differs"):
        dpm.run(fn, **SAVES)


def test_an_edit_during_the_run_refuses_a_resize():
    write("rate", "2")
    with pytest.raises(dpm.UsageError, match=r"line \d+ .* would read rate again, .*world\.once"):
        dpm.run(reads_at_each_entry, 2, **GROW)


def test_an_edit_costs_a_job_that_saves_or_has_a_policy_no_work():
    def fn(world):
        rate = int(Path("rate").read_text())
        s = world.state(total=0)
        assert s.total >= 0  # so that each save is rehearsed
        for step in world.steps():
            s.total += rate
            if step == 0:
                edit_from_outside("rate", "3")
            if step > 9 and (world.size > 1 or world._entry.declined):
                return s.total / (step + 1), world.size
            time.sleep(0.01)

    write("rate", "2")
    assert dpm.run(fn, size=1, policy=lambda _: 2, **SAVES) == (2, 1)


@pytest.mark.parametrize("fn", [reads_once, reads_in_init])
def test_a_file_that_is_read_only_once_may_be_edited(fn):
    write("rate", "2")
    assert dpm.run(fn, 2, **GROW) == 16


def test_a_file_that_is_saved_again_as_it_was_is_no_edit():
    write("rate", "3")
    assert dpm.run(reads_at_each_entry, 2, **GROW) == 24


def test_a_script_that_is_copied_for_the_record_may_be_edited():
    def fn(world):
        if world.rank == 0:
            shutil.copy("script.py", "copy.py")
        return add_up(world, 2)

    for text in "# first", "# second":
        write("script.py", text)
        assert dpm.run(fn, **SAVES) == 16


def test_a_link_counts_by_what_it_leads_to():
    write("two", "2"), write("three", "3")
    on_first(lambda: os.symlink("two", "rate"))
    assert dpm.run(reads_at_each_entry, **SAVES) == 16
    on_first(lambda: (os.remove("rate"), os.symlink("three", "rate")))
    with pytest.raises(dpm.UsageError, match="the file rate differs"):
        dpm.run(reads_at_each_entry, **SAVES)


def looks_for_a_rate(world):
    return add_up(world, int(Path("rate").read_text()) if os.path.exists("rate") else 2)


def tries_for_a_rate(world):
    try:
        rate = int(Path("rate").read_text())
    except FileNotFoundError:
        rate = 2
    return add_up(world, rate)


@pytest.mark.parametrize("fn", [looks_for_a_rate, tries_for_a_rate])
def test_an_optional_file_may_not_come_or_go_before_a_resume(fn):
    assert dpm.run(fn, **SAVES) == dpm.run(fn, **SAVES) == 16
    on_first(lambda: (Path("rate").write_text("3"), time.sleep(0.05)))  # dates are coarse
    with pytest.raises(dpm.Error, match=r"would read rate.* (appeared|no longer)"):
        dpm.run(fn, **SAVES)
    assert dpm.run(fn, resume="changed", **SAVES) == 6 * 2 + 2 * 3

    elsewhere = SAVES | {"checkpoint": "other"}
    assert dpm.run(fn, **elsewhere) == 24
    on_first(lambda: os.remove("rate"))
    with pytest.raises(dpm.Error, match=r"rate (has gone|again, which is no longer)"):
        dpm.run(fn, **elsewhere)


def works_in_a_folder(world):
    rate = int(Path("rate").read_text())
    os.makedirs("out", exist_ok=True)
    os.chdir("out")
    s = world.state(total=0)
    for step in world.steps(8):
        s.total += rate
        if world.rank == 0:
            with open("log", "a") as log:
                print(step, file=log)
    return s.total


def test_each_entry_starts_in_the_same_directory(folder):
    write("rate", "2")
    for _ in range(2):
        assert dpm.run(works_in_a_folder, **GROW | SAVES) == 16
        os.chdir(folder)
        assert on_first(lambda: Path("out/log").read_text().split()) == [*"01234567"]
    dpm.testing.check_elastic(works_in_a_folder)
    write("rate", "3")
    with pytest.raises(dpm.UsageError, match="the file rate differs"):
        dpm.run(works_in_a_folder, **SAVES)


@pytest.mark.parametrize("is_in_step", [False, True])
def test_a_change_of_directory_that_no_entry_would_repeat_is_refused(is_in_step):
    def fn(world):
        world.once("go", lambda: is_in_step or os.chdir("out"))
        for step in world.steps(8):
            if is_in_step and step == 0:
                os.chdir("out")

    on_first(lambda: os.mkdir("out"))
    with pytest.raises(dpm.UsageError, match=r"would then start in the directory .* not in .*/out"):
        dpm.run(fn, **GROW)


def test_scratch_lets_a_file_differ():
    def fn(world):
        world.scratch(Path("rate"))
        return reads_at_each_entry(world, 2)

    write("rate", "2")
    assert dpm.run(fn, **GROW) == 4 * 2 + 4 * 3


def test_a_file_that_the_set_up_makes_for_its_size_and_time_is_no_input():
    def fn(world):
        if world.rank == 0:
            Path("parts").write_text(f"{world.size} {time.time():.9f}")
        world.comm.Barrier()
        parts = int(Path("parts").read_text().split()[0])
        assert parts == world.size
        return add_up(world, 2)

    assert dpm.run(fn, **GROW | SAVES) == dpm.run(fn, size=1, **SAVES) == 16


def look_first():
    return np.load("restart.npy") if os.path.exists("restart.npy") else None


def look_for_newest():
    return np.load(found[-1]) if (found := sorted(Path().glob("*.npy"))) else None


def try_it():
    try:
        return np.load("restart.npy")
    except FileNotFoundError:
        return None


def restarts_by_name(world):
    u = world.array("u", (4,))
    if os.path.exists("restart.npy"):
        u.local[:] = np.load("restart.npy")
    return count_and_save(world, u)


def restarts_from_newest(world):
    u = world.array("u", (4,))
    if (saved := look_for_newest()) is not None:
        u.local[:] = saved
    return count_and_save(world, u)


def count_and_save(world, u):
    at = world.context or 2
    for step in world.steps(8):
        u.local[:] += 1
        if step == at and world.rank == 0:
            time.sleep(0.05)  # dates are coarse
            np.save("restart.npy", u.local[0])
            time.sleep(0.05)
    return world.comm.allreduce(u.local.sum())


def restarts_by_trying(world):
    u = world.array("u", (4,))
    if (saved := try_it()) is not None:
        u.local[:] = saved
    return count_and_save(world, u)


@pytest.mark.parametrize("fn", [restarts_by_name, restarts_from_newest, restarts_by_trying])
def test_a_restart_file_of_the_programs_own_cannot_set_the_data_back(fn):
    with pytest.raises(dpm.UsageError, match="the code before the loop changes array 'u'"):
        dpm.run(fn, **GROW)


@pytest.mark.parametrize("fn", [restarts_by_name, restarts_from_newest, restarts_by_trying])
def test_nor_can_one_that_is_first_written_after_the_last_save(fn):
    assert dpm.run(fn, context=7, **SAVES) == 32
    with pytest.raises(dpm.Error, match=r"would read restart\.npy"):
        dpm.run(fn, context=7, **SAVES)


@pytest.mark.parametrize("first", [None, 1.0])
def test_a_restart_file_may_give_the_first_values(first):
    def fn(world):
        saved = look_first()
        u = world.array("u", (4,), init=lambda a, b: np.full(b - a, saved or 0.0))
        return count_and_save(world, u)

    if first:
        on_first(lambda: np.save("restart.npy", first))
    for _ in range(2):
        assert dpm.run(fn, **GROW | SAVES) == 32 + 4 * (first or 0)


def setting(name):
    return int(os.environ[name])


def by_item(world):
    return add_up(world, int(os.environ["RATE"]))


def by_getenv(world):
    rate = 3
    if os.getenv("RATE", "2") == "2":
        rate = 2
    return add_up(world, rate)


def by_helper(world):
    return add_up(world, setting("RATE"))


def by_prefix(world):
    return add_up(world, sum(int(os.environ[f"RA{it}"]) for it in ["te".upper()]))


def by_expansion(world):
    return add_up(world, int(os.path.expandvars("${RATE}")))


def by_argument(world):
    return add_up(world, int(sys.argv[1]))


def by_call(world):
    rates = []
    rates.append(int(sys.argv[1]))
    return add_up(world, rates[0])


def by_condition(world):
    rates = [2]
    if os.environ["RATE"] == "3":
        rates.append(1)
    return add_up(world, sum(rates))


def by_arguments(world):
    (rate,) = map(int, sys.argv[1:])
    return add_up(world, rate)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (by_item, r"os.environ\['RATE'\]"),
        (by_getenv, r"os.environ\['RATE'\]"),
        (by_helper, r"os.environ\['RATE'\]"),
        (by_prefix, r"os.environ\['RA\*'\]"),
        (by_expansion, r"os.environ\['RATE'\]"),
        (by_argument, r"sys.argv\[1\]"),
        (by_call, r"sys.argv\[1\]"),
        (by_condition, r"os.environ\['RATE'\]"),
        (by_arguments, "the command line"),
    ],
)
def test_a_sweep_by_the_surroundings_does_not_resume_from_another_run(fn, words, monkeypatch):
    def run_with(rate):
        monkeypatch.setenv("RATE", rate)
        monkeypatch.setattr(sys, "argv", ["script", rate])
        return dpm.run(fn, **SAVES)

    assert run_with("2") == run_with("2") == 16
    with pytest.raises(dpm.UsageError, match=f"{words} differs"):
        run_with("3")


def test_what_describes_the_launch_or_is_only_printed_may_differ(monkeypatch):
    def fn(world):
        job, threads = os.environ["SLURM_JOB_NAME"], os.getenv("OMP_NUM_THREADS")
        print(job, threads, sys.argv, os.environ["REMARK"])
        return add_up(world, 2)

    for text in "1", "2":
        for name in "SLURM_JOB_NAME", "OMP_NUM_THREADS", "REMARK":
            monkeypatch.setenv(name, text)
        monkeypatch.setattr(sys, "argv", ["script", text])
        assert dpm.run(fn, **SAVES) == 16
