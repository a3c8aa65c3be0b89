"""A worker's death doubles no output, and nothing hangs or is cut short."""

import functools
import os
import signal
import threading
import weakref
from pathlib import Path

import dpm
import pytest
from farm import runs


def die_once(log):
    if not os.path.exists(f"{log}.died"):
        os.mkdir(f"{log}.died")
        os.kill(os.getpid(), signal.SIGKILL)


def append(log, n, dies_before=None, dies_after=None, every=1):
    if n == dies_before:
        die_once(log)
    if n % every == 0:
        with open(log, "a") as file:
            print(n, file=file)
    if n == dies_after:
        die_once(log)
    return n


@pytest.mark.parametrize("options", [{}, {"chunksize": 500}])
@pytest.mark.parametrize("every", [1, 100])
def test_only_the_call_that_was_running_is_repeated_and_dpm_says_so(
    here, log, capfd, options, every
):
    with dpm.Executor(1) as pool:
        work = functools.partial(append, log, dies_before=1550, every=every)
        assert list(pool.map(work, range(2000), **options)) == list(range(2000))
    assert runs(log) == list(range(0, 2000, every))
    assert capfd.readouterr().err.count("runs again") == 1


@pytest.mark.parametrize("every", [1, 699])
@pytest.mark.parametrize("output", ["print(n)", "ctypes.CDLL(None).dprintf(1, b'%d ', n)"])
def test_a_death_does_not_repeat_what_earlier_calls_have_printed(launcher, output, every):
    script = f"""
        import ctypes, os, dpm
        def say(n):
            if n == 700 and not os.path.exists("died"):
                os.mkdir("died"), os._exit(1)
            if n % {every} == 0:
                {output}
        with dpm.Executor(1) as pool:
            list(pool.map(say, range(1000)))
    """
    said = launcher.python(script, n=None).stdout.split()
    assert said == list(map(str, range(0, 1000, every)))


@pytest.mark.parametrize(("ranks", "every"), [(1, 1), (1, 100), (2, 1)])
def test_a_call_that_had_begun_to_append_fails_instead(here, log, ranks, every):
    def work(n):
        is_last = dpm.current_world().rank == ranks - 1
        return append(log, n, dies_after=last, every=every) if is_last else n

    last = 5 * every
    with dpm.Executor(1, ranks=ranks) as pool:
        results = pool.map(work, range(last + 1))
        assert [next(results) for _ in range(last)] == list(range(last))
        with pytest.raises(dpm.MemberLost, match=f"had begun to append to {log}.*retries="):
            next(results)
    assert runs(log) == list(range(0, last + 1, every))


def test_with_retries_it_is_repeated(here, log):
    with dpm.Executor(1, retries=1) as pool:
        assert pool.submit(append, log, 0, dies_after=0).result() == 0
    assert runs(log) == [0, 0]


def test_a_file_that_the_initializer_has_opened_counts_as_appended_to(here, log):
    def start():
        global output
        output = open(log, "a", buffering=1)  # noqa: SIM115

    def work():
        print(0, file=output)
        die_once(log)

    with dpm.Executor(1, initializer=start) as pool:
        assert isinstance(pool.submit(work).exception(), dpm.MemberLost)
    assert runs(log) == [0]


def test_a_result_too_large_for_the_caller_fails_its_own_future(launcher):
    script = """
        import resource, dpm, numpy as np, psutil
        with dpm.Executor(1) as pool:
            pool.submit(int).result()
            most = psutil.Process().memory_info().vms + (100 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (most, -1))
            large, small = pool.submit(np.zeros, 50_000_000), pool.submit(int)
            print(type(large.exception()).__name__, small.result())
    """
    assert launcher.python(script, n=None).stdout == "MemoryError 0\n"


def write_later(path):
    threading.Timer(1.5, Path(path).touch).start()


@pytest.mark.parametrize("options", [{}, {"ranks": 2}, {"max_tasks_per_child": 1}])
def test_shutdown_waits_for_a_workers_threads(here, log, monkeypatch, options):
    monkeypatch.setenv("DPM_GRACE", "1")
    with dpm.Executor(1, **options) as pool:
        pool.submit(write_later, log).result()
    assert log.exists()


def test_a_worker_is_replaced_after_its_most_tasks(here, capfd):
    with dpm.Executor(1, max_tasks_per_child=3) as pool:
        pids = [pool.submit(os.getpid) for _ in range(6)]
        pids = [it.result() for it in pids] + list(pool.map(lambda _: os.getpid(), range(7)))
    assert [pids.count(it) for it in dict.fromkeys(pids)] == [3, 3, 3, 3, 1]
    assert capfd.readouterr().err == ""


def test_map_lets_go_of_a_result_once_it_has_yielded_it(pool):
    for result in pool.map(lambda n: {n}, range(50), chunksize=25):
        kept = weakref.ref(result)
        del result
        assert kept() is None


def test_a_death_does_not_repeat_calls_that_have_made_a_folder(here, tmp_path):
    def work(n):
        if n == 300 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        os.mkdir(tmp_path / str(n))
        return n

    with dpm.Executor(1) as pool:
        assert list(pool.map(work, range(400))) == list(range(400))


def test_a_script_ends_with_its_terminal(launcher):
    script = """
        import os, signal, time, dpm
        dpm.Executor(1).submit(time.sleep, 100)
        os.kill(os.getpid(), signal.SIGHUP)
    """
    launcher.python(script, n=None, status=-signal.SIGHUP)


def test_a_default_timeout_for_sockets_does_no_harm(launcher):
    script = """
        import socket, dpm

        socket.setdefaulttimeout(30)
        with dpm.Executor(1) as pool:
            print(pool.submit(abs, -3).result())
    """
    assert launcher.python(script, n=None).stdout == "3\n"
