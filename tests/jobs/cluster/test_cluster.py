"""What a cluster does while its members live. Most tests share one."""

import concurrent.futures
import os
import threading
import time

import dpm
import numpy as np
import psutil
import pytest
from support import all_gone, wait_for


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DPM_DIR", str(tmp_path_factory.mktemp("names")))
        made = dpm.Cluster(4)
    made.execute("import os, sys, time, dpm, numpy as np", setup=True)
    made.execute("pid = os.getpid()")
    pids = made["pid"]
    yield made
    made.close()
    assert all_gone(pids, within=0)


@pytest.fixture
def cluster(shared):
    """Two members, and two parked."""
    shared.resize(2)
    return shared


def count_up(world, steps, gate=None):
    """Go on for that many steps, or until the gate exists."""
    u = world.array("counts", 6, init=lambda start, stop: np.arange(start, stop))
    done = world.tally("done")
    s = world.state(steps=0)
    for _ in world.steps(steps):
        u.local += 1
        s.steps += 1
        done.add(len(u.local))
        if gate and world.comm.bcast(gate.exists()):
            break
    return u.gather(), done.total(), s.steps, [change.new_size for change in world.history]


def test_each_run_has_fresh_loops_and_state(cluster):
    for steps in (3, 5):
        field, done, _, sizes = cluster.run(count_up, steps)
        assert (field.tolist(), done, sizes) == ([n + steps for n in range(6)], 6 * steps, [])
    assert cluster.run(lambda world: world.array("counts", 9).counts) == [5, 4]


def test_a_submitted_job_is_resized_while_it_runs(cluster, tmp_path):
    future = cluster.submit(count_up, None, tmp_path / "gate")
    assert isinstance(future, concurrent.futures.Future)
    for size in (4, 4, 1, 3):
        cluster.resize(size)
        assert cluster.size == size
    (tmp_path / "gate").touch()
    field, done, steps, sizes = future.result()
    assert (field.tolist(), done, sizes) == ([n + steps for n in range(6)], 6 * steps, [4, 1, 3])


def test_a_resize_that_the_job_does_not_live_to_see_is_made_after_it(cluster, tmp_path):
    future = cluster.submit(lambda world: wait_for((tmp_path / "gate").exists) and world.size)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        resized = threads.submit(cluster.resize, 3)
        wait_for(cluster._status.first_pending)
        (tmp_path / "gate").touch()
        resized.result()
    assert (future.result(), cluster.size) == (2, 3)


def test_resizes_asked_for_at_once_are_all_made(cluster, tmp_path):
    future = cluster.submit(count_up, None, tmp_path / "gate")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(cluster.resize, (1, 3, 4)))
    (tmp_path / "gate").touch()
    assert sorted(future.result()[3]) == [1, 3, 4]


def test_a_job_resizes_itself(cluster):
    def fn(world):
        for step in world.steps(3):
            if step == 0:
                world.grow(2)
            if step == 2:
                world.shrink(1)
        return world.size, world.generation

    assert (cluster.run(fn), cluster.size) == ((4, 1), 3)


def test_a_carriage_return_ends_a_line(cluster):
    cluster.execute("x = 1\r5")
    assert set(cluster["x"]) == {1}


def test_declared_data_survives_and_jobs_reach_it(cluster):
    cluster["length"] = 8
    cluster.execute(
        """
        class Item:
            def __init__(self, n):
                self.n = n
        field = world.array("field", length, init=np.arange)
        items = world.rows("items", lambda: [Item(world.rank)] * 2)
        s = world.state(first=Item(7))
        """,
        setup=True,
    )
    cluster.execute("field.local *= 2; mine = world.rank + 10")
    cluster.resize(3)

    def add_one(world):
        world.array("field", 8).local += 1
        return world.state().first.n

    assert cluster.run(add_one) == 7
    assert np.concatenate(cluster["field.local"]).tolist() == list(range(1, 17, 2))
    assert [[item.n for item in share] for share in cluster["items.local"]] == [[0, 0], [1], [1]]
    cluster.execute("mine = globals().get('mine')")
    assert cluster["mine"] == [10, 11, None]


def test_the_latest_value_reaches_later_members_despite_set_up_code(cluster):
    cluster["a"] = 1
    cluster.execute("b = 0", setup=True)
    cluster.execute("twice = a + b", setup=True)
    cluster["a"], cluster["b"] = 5, 6
    cluster.resize(4)
    assert (cluster["a"], cluster["b"], cluster["twice"]) == ([5] * 4, [6] * 4, [11] * 4)


def test_growing_says_when_a_cell_has_changed_a_value_that_newcomers_get(cluster, capsys):
    cluster["dt"] = 0.1
    cluster.execute("dt = 0.5")
    cluster.resize(3)
    assert "a cell has changed dt" in capsys.readouterr().err
    cluster["dt"] = 0.5


def test_set_up_code_that_fails_after_a_resize_is_dropped(cluster, capsys, tmp_path):
    def break_set_up(size):
        cluster.execute("plain_only = 1")
        cluster.execute("plain_only += 1", setup=True)
        cluster.execute("del plain_only")
        cluster.execute(f"after{size} = world.array('after', 4)", setup=True)

    break_set_up(3)
    with pytest.raises(dpm.MemberError, match=r"(?s)resize to 3 was made.*NameError"):
        cluster.resize(3)
    assert cluster.size == cluster.history[-1].new_size == len(cluster["after3.local"]) == 3

    break_set_up(4)
    future = cluster.submit(count_up, None, tmp_path / "gate")
    cluster.resize(4)
    (tmp_path / "gate").touch()
    assert future.result()[3] == [4] and capsys.readouterr().err.count("is dropped") == 1


def test_interrupted_set_up_code_runs_before_the_next_command(cluster, tmp_path):
    cluster["flags"] = tmp_path
    slow = "if (flags / 'slow').exists(): (flags / 'asleep').touch(), time.sleep(100)"
    cluster.execute(f"{slow}\nlate = world.array('late', 3)", setup=True)
    (tmp_path / "slow").touch()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        resizing = threads.submit(cluster.resize, 3)
        wait_for((tmp_path / "asleep").exists)
        cluster.interrupt()
        assert isinstance(resizing.exception(), concurrent.futures.CancelledError)
    (tmp_path / "slow").unlink()
    assert (cluster.size, cluster["late.start"]) == (3, [0, 1, 2])


def test_a_cell_resizes_when_it_ends(cluster):
    cluster.execute("runs = 0")
    cluster.execute("runs += 1; world.resize(3)")
    cluster.execute("if world.rank == 0: world.leave()")
    cluster.execute("runs = globals().get('runs'); who = world.id")
    assert (cluster.size, cluster["runs"]) == (2, [1, None])
    assert [change.new_size for change in cluster.history[-2:]] == [3, 2]
    assert 0 not in cluster["who"]  # the owner is parked


def test_output_is_labelled_and_folded(cluster, capsys):
    cluster.resize(4)
    cluster.execute(
        """
        print("same")
        if world.rank == 1:
            print("extra")
        print("odd" if world.rank % 2 else "even")
        print("ü", file=sys.stderr, end="")
        world.rank // 3
        """
    )
    cluster.execute("os.system('echo from a shell'); 5;", ranks=[1, 2])
    out, err = capsys.readouterr()
    lines = ["[0-3] same", "[0,2] even", "[1] extra", "[1,3] odd", "[0-2] 0", "[3] 1"]
    assert sorted(out.splitlines()) == sorted([*lines, "[1-2] from a shell"])
    assert err == "[0-3] ü\n"


def test_output_streams_while_the_command_runs(cluster, capsys, tmp_path):
    def fn(world):
        print(f"from {world.rank}")
        wait_for((tmp_path / "gate").exists)

    future, seen = cluster.submit(fn), []
    wait_for(lambda: seen.append(capsys.readouterr().out) or "[1] from 1" in "".join(seen))
    assert future.running()
    (tmp_path / "gate").touch()
    future.result()


def test_an_error_names_the_rank_and_the_line_and_loses_nothing(cluster):
    cluster.execute("kept = world.array('kept', 4, init=np.arange); comm = world.comm")
    with pytest.raises(dpm.MemberError) as caught:
        cluster.execute("x = 1\nx / (world.rank - 1)\ncomm.bcast('stale')")
    assert caught.value.rank == 1
    assert "line 2" in str(caught.value) and "x / (world.rank - 1)" in str(caught.value)
    assert "dpm/" not in str(caught.value)
    cluster.execute("got = comm.bcast('fresh'), kept.local.tolist()")
    assert cluster["got"] == [("fresh", [0, 1]), ("fresh", [2, 3])]
    with pytest.raises(dpm.MemberError, match="ranks 0-1 of 2 failed") as caught:
        cluster.execute("raise SystemExit(0)")
    assert str(caught.value).count("Traceback") == 1


LONE_BREAK = "for step in world.steps(10**9):\n    if step == 2 and world.rank: break"


@pytest.mark.parametrize(
    ("act", "kind", "words"),
    [
        (lambda c: c["absent"], KeyError, "no variable 'absent' on rank 0-1"),
        (lambda c: c["a b"], ValueError, "not a variable's name"),
        (lambda c: c["world"], TypeError, "cannot be pickled"),
        (lambda c: c.run(lambda w: threading.Lock()), TypeError, "the result cannot be pickled"),
        (lambda c: c.run(print, threading.Lock()), TypeError, "cannot be pickled"),
        (lambda c: c.run(lambda w: c.size), TypeError, "members use `world`"),
        (lambda c: c.run(3), TypeError, "must be a function"),
        (lambda c: c.execute("def f(:"), SyntaxError, "line 1"),
        (lambda c: c.execute("1", ranks=[2]), ValueError, "there is no rank 2"),
        (lambda c: c.execute("1", setup=True, ranks=0), ValueError, "takes no ranks"),
        (lambda c: c.execute("world.grow(1)", setup=True), dpm.UsageError, "plain cell"),
        (lambda c: c.execute("world.array('half', 2)", ranks=0), dpm.UsageError, "out of step"),
        (lambda c: c.execute("[*world.steps(3 + world.rank)]"), ValueError, r"steps\(3.*steps\(4"),
        (lambda c: c.execute(LONE_BREAK), dpm.UsageError, "out of step"),
        (lambda c: c.resize(0), ValueError, "at least 1"),
        (lambda c: c.resize(2.0), TypeError, "integer"),
        (lambda c: c.resize(4000), ValueError, "DPM_MAX_SIZE=4000"),
        (lambda c: dpm.Cluster(4000), ValueError, "DPM_MAX_SIZE=4000"),
    ],
)
def test_bad_input_is_refused_and_the_cluster_goes_on(cluster, act, kind, words):
    with pytest.raises(kind, match=words):
        act(cluster)
    assert cluster.run(lambda world: world.comm.allreduce(1)) == 2


def test_a_refused_resize_leaves_the_cluster_as_it_was(cluster):
    cluster.execute("world.state().odd = world.rank")
    with pytest.raises(dpm.UsageError, match="disagree on the field 'odd'"):
        cluster.resize(3)
    cluster.execute("del world.state().odd")
    cluster.execute("sent = np.ones(1 << 20); world.comm.Isend(sent, 1, tag=9).Free()", ranks=0)
    with pytest.raises(dpm.UsageError, match="never received a message from rank 0 with tag 9"):
        cluster.resize(1)
    assert cluster.size == 2

    def narrow(world):
        world.array("narrow", 4, halo=2)
        for _ in world.steps():
            pass

    future = cluster.submit(narrow)
    with pytest.raises(ValueError, match="halo of array 'narrow'"):
        cluster.resize(3)
    cluster.interrupt()
    assert isinstance(future.exception(), concurrent.futures.CancelledError)
    cluster.resize(3)  # the array went with its job


def test_a_handle_from_a_plain_cell_says_how_to_keep_it(cluster):
    cluster.execute("plain = world.array('plain', 4)")
    cluster.resize(1)
    with pytest.raises(dpm.UsageError, match="--setup"):
        cluster.execute("plain.local")


def test_an_interrupt_stops_every_member_at_the_same_step(cluster, tmp_path):
    cluster.execute("progress = world.array('progress', 2)")

    def fn(world):
        progress = world.array("progress", 2)
        for _ in world.steps():
            progress.local += 1
            (tmp_path / "running").touch()

    running, queued, last = cluster.submit(fn), cluster.submit(fn), cluster.submit(lambda w: 5)
    assert queued.cancel()
    wait_for((tmp_path / "running").exists)
    cluster.interrupt()
    with pytest.raises(concurrent.futures.CancelledError) as caught:
        running.result()
    (first,), (second,) = cluster["progress.local"]
    assert first == second == int(str(caught.value).split()[-1]) and last.result() == 5


def test_an_interrupt_reaches_code_outside_any_loop(cluster, tmp_path):
    future = cluster.submit(lambda world: (tmp_path / "running").touch() or time.sleep(100))
    wait_for((tmp_path / "running").exists)
    cluster.interrupt()
    assert "outside a loop" in str(future.exception())
    assert cluster.run(lambda world: world.comm.allreduce(1)) == 2


def test_idle_members_sleep(cluster):
    """A spinning process would be seen running nearly every time."""
    cluster.resize(4)
    cluster.execute("pid = os.getpid()")
    processes = [psutil.Process(pid) for pid in cluster["pid"]]
    cluster.resize(2)
    wait_for(lambda: all(process.status() == psutil.STATUS_SLEEPING for process in processes))
    states = [time.sleep(0.005) or process.status() for process in processes * 25]
    assert states.count(psutil.STATUS_SLEEPING) > 80


def test_the_view_lists_every_process_and_escapes_text(cluster):
    def fn(world):
        for _ in world.steps(name="<b>bold</b>"):
            pass

    future = cluster.submit(fn)
    page = wait_for(lambda: "bold" in (page := cluster._repr_html_()) and page)
    cluster.interrupt()
    future.exception()
    assert (page.count("<td>active"), page.count("<td>parked"), page.count(" MB")) == (2, 2, 4)
    assert "&lt;b&gt;bold" in page and "<b>bold" not in page


def test_history_plots_size_step_time_and_pauses(cluster):
    def fn(world):
        for step in world.steps(8):
            time.sleep(0.01)
            if step == 3:
                world.resize(3)
        return world.history

    history = cluster.run(fn)
    sizes, steps, pauses = (axes.lines[0].get_ydata() for axes in history.plot().axes)
    assert list(dict.fromkeys(sizes)) == [2, 3]
    assert np.count_nonzero(np.array(steps) >= 10) == 4  # both ends of two spells
    assert list(pauses) == [history[0].pause * 1e3]


def test_a_forked_child_cannot_use_or_close_the_cluster(cluster):
    if (pid := os.fork()) == 0:
        try:
            cluster.close()
            cluster["pid"]
        except dpm.UsageError:
            os._exit(7)
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    assert cluster.run(lambda world: world.size) == 2


def test_large_values_arrive_whole_and_newcomers_get_them_as_they_were_set(cluster):
    grid, fixed = np.arange(90_000.0).reshape(300, 300).T, np.arange(50_001, dtype=np.int64)
    fixed.flags.writeable = False
    cluster["large"] = {"grid": grid, "fixed": fixed, "text": "x" * 300_001}
    cluster.execute("large['grid'] += 1")
    cluster.resize(3)
    copies = cluster["large"]
    assert [np.unique(it["grid"] - grid).tolist() for it in copies] == [[1], [1], [0]]
    for it in copies:
        assert it["grid"].flags.writeable and it["grid"].flags.f_contiguous
        assert it["fixed"].flags.aligned and np.array_equal(it["fixed"], fixed)
        assert it["text"] == "x" * 300_001
    doubled = cluster.run(lambda world, values: 2 * values, grid)
    assert doubled.flags.writeable and np.array_equal(doubled, 2 * grid)
    cluster["large"] = None
