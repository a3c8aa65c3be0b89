"""The protocols against foreign programs and real clock offsets."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, needs_open_mpis_settings

LONG, FOREIGN = "x" * 20_000, "océan 海"
OURS = """
    import sys, dpm
    import numpy as np
    from mpi4py import MPI

    try:
        own = [group.size for group in dpm.handshake(sys.argv[1:]).values()]
    except dpm.UsageError as error:
        own = str(error)
    foreign = np.zeros(16, np.intc)
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, foreign)
    if sys.argv[1:]:
        print(own, foreign[2:5].tolist())
"""


def test_the_handshake_with_a_peer_that_shares_no_code(launcher):
    peer = [":", "-n", "1", launcher.compile(ROOT / "tests/c/foreign_peer.c"), "1"]
    ours = [":", "-n", "1", sys.executable, launcher.write(OURS)]
    words = [*peer[3:], FOREIGN, "theirs", LONG, *ours, "ours", LONG, FOREIGN, "é", *ours, *peer]
    # MPICH's shared-memory collectives hang among programs that differ in their thread level.
    done = launcher.run([*words, *peer, "é"], n=1, env={"MPIR_CVAR_DEVICE_COLLECTIVES": "none"})
    # The foreign ranks' sizes are summed by position: FOREIGN and é are both first.
    assert done.stdout == "[1, 2, 2, 2] [4, 1, 2]\n"


def test_a_peer_of_another_version_is_an_error(launcher):
    peer = launcher.compile(ROOT / "tests/c/foreign_peer.c")
    words = [peer, "0", ":", "-n", "1", sys.executable, launcher.write(OURS), "a"]
    assert "a peer speaks version 0" in launcher.run(words, n=1).stdout


def test_the_coupling_goes_on_while_the_ocean_resizes(launcher):
    ocean, atmosphere = (ROOT / f"examples/{name}.py" for name in ("ocean", "atmosphere"))
    done = launcher.python(ocean, ":", "-n", "1", sys.executable, atmosphere)
    air, sea = 20 * np.sin(np.linspace(0, np.pi, 64)), np.zeros(64)
    for _ in range(30):
        sea = (np.roll(sea, 1) + np.roll(sea, -1)) / 2 + 0.1 * (air - sea)
    assert done.stdout == f"The warmest water is at {float(sea.max())!r} degrees\n"


@needs_open_mpis_settings
def test_over_tcp_a_send_that_is_too_long_raises_and_writes_nothing(launcher):
    tests = [ROOT / "tests/ranks/protocols/test_exchanger.py", "-k", "size"]
    words = [sys.executable, "-m", "pytest", "-q", "-p", "dpm.pytest_plugin", *tests]
    assert " passed" in launcher.run(words, env={"OMPI_MCA_btl": "self,tcp"}).stdout


def test_timing_a_collective(launcher):
    done = launcher.python(ROOT / "examples/time_collective.py")
    assert float(re.match(r"Bcast of 256 KiB: (\S+) µs", done.stdout)[1]) > 0


def test_clocks_in_time_namespaces(launcher):
    if subprocess.run(["unshare", "--time", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("this user may not make time namespaces")
    script = launcher.write("""
        import time, dpm

        def check(clock):
            own = int(open("/proc/self/timens_offsets").read().split()[1])
            assert abs(clock.offset - (500 - own)) <= clock.error_bound < 1, clock.offsets()
            assert abs(clock.now() - time.monotonic() - clock.offset) < 1
            return round(clock.offset)

        def fn(world):
            s = world.state(latest=0, offsets=[])
            for step in world.steps(4):
                offsets = world.comm.allgather(check(world.clock))
                assert offsets == [round(row.offset) for row in world.clock.offsets()]
                assert world.clock.now() + 2 * world.clock.error_bound >= s.latest
                s.latest, s.offsets = world.comm.bcast(world.clock.now()), offsets
                [lambda: world.grow(2), lambda: world.remove(0), world.clock.sync, list][step]()
            return s.offsets, all(0 < change.pause < 60 for change in world.history)

        check(dpm.Clock(drift_seconds=0.01))
        print(dpm.run(fn) or "", end="")
    """)
    ranks = [
        ["unshare", "--time", f"--monotonic={at}", "--fork", sys.executable, script]
        for at in (500, 7, 9000)
    ]
    words = [*ranks[0], ":", "-n", "1", *ranks[1], ":", "-n", "1", *ranks[2]]
    assert launcher.run(words, n=1).stdout == "([493, -8500, 500, 500], True)"


def test_a_rollup_whose_rank_never_comes_lets_the_job_end(launcher):
    script = """
        import dpm
        from mpi4py import MPI

        try:
            if MPI.COMM_WORLD.rank not in (1, 4):
                dpm.rollup("here", root=2, fanout=2, timeout=3)
        except dpm.Timeout as error:
            print(error.missing)
        MPI.COMM_WORLD.Barrier()
    """
    assert launcher.python(script, n=6).stdout == "[1, 4]\n"
