"""Spawned processes talk to the others of their host through shared memory, and nothing is lost."""

import pytest
from dpm._base import mpi_library
from support import needs

pytestmark = needs(mpi_library.uses_workaround("shared-memory"), "dpm's bypass of TCP")

OBSERVE = """
    import os, socket, struct, sys, time
    import dpm, numpy as np
    from mpi4py import MPI

    def tcp_bytes():
        total = 0
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            try:
                connection = socket.socket(fileno=descriptor)
            except OSError:
                continue
            if connection.family == socket.AF_INET and connection.type == socket.SOCK_STREAM:
                facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += struct.unpack_from("Q", facts, 128)[0]  # tcpi_bytes_received
            connection.detach()
        return total

    def pairs():
        with open("/proc/self/maps") as maps:
            return maps.read().count("dpm-rings")
"""

# Three spawns, and two threads in each process, which all send at once before any receives.
TRAFFIC = """
    from concurrent.futures import ThreadPoolExecutor

    def messages(lane, source, target):
        random = np.random.default_rng([lane, source, target])
        for length in (2 ** random.uniform(0, 18.5, 40)).astype(int):
            yield random.integers(1 << 60, size=length), random.random() < 0.3

    def talk(comm, lane):
        peers = [rank for rank in range(comm.size) if rank != comm.rank]
        sends, kinds, received = [], [], 0
        for peer in peers:
            for data, is_strided in messages(lane, comm.rank, peer):
                if is_strided:
                    kinds.append(MPI.INT64_T.Create_vector(len(data), 1, 2).Commit())
                    data = [np.repeat(data, 2), 1, kinds[-1]]
                sends.append(comm.Isend(data, peer, lane))
        for peer in peers:
            for expected, _ in messages(lane, peer, comm.rank):
                data = np.empty_like(expected)
                comm.Recv([data, MPI.INT64_T], peer, lane)
                assert np.array_equal(data, expected)
                received += data.nbytes
        MPI.Request.Waitall(sends)
        for kind in kinds:
            kind.Free()
        return received

    def fn(world):
        list(world.steps(3))
        before = tcp_bytes()
        with ThreadPoolExecutor() as threads:
            received = sum(threads.map(talk, [world.comm] * 2, range(2)))
        return world.comm.gather((tcp_bytes() - before) / received)

    if shares := dpm.run(fn, schedule={1: 2, 2: 4}):
        print("memory" if max(shares) < 0.2 else "TCP" if min(shares) > 0.5 else shares)
"""
UCX = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}


@pytest.mark.parametrize(
    ("env", "way"),
    [
        ({}, "memory"),
        ({"OMPI_MCA_smsc": "^cma", "OMPI_MCA_btl_vader_single_copy_mechanism": "none"}, "memory"),
        ({"OMPI_MCA_btl": "^sm,vader"}, "TCP"),
        pytest.param({"OMPI_MCA_btl": "self,tcp"}, "TCP", marks=pytest.mark.slow),
        pytest.param({"DPM_WORKAROUNDS_OFF": "shared-memory"}, "TCP", marks=pytest.mark.slow),
    ],
)
def test_messages_of_any_size_and_shape_arrive_by_the_way_that_the_settings_allow(
    launcher, env, way
):
    assert launcher.python(OBSERVE + TRAFFIC, n=1, env=env).stdout == f"{way}\n"


@pytest.mark.slow
@needs(mpi_library.uses_workaround("ucx-address"), "a pml for UCX that is built in")
def test_ucx_shares_memory_too(launcher):
    done = launcher.python(OBSERVE + TRAFFIC, n=1, env=UCX | {"UCX_NET_DEVICES": "lo"})
    assert done.stdout == "memory\n"


def test_the_memory_of_a_leaver_is_released(launcher):
    script = """
    def fn(world):
        seen = world.state(pairs=[])
        for _ in world.steps(4):
            for _ in range(5):
                world.comm.alltoall(range(world.size))
            deadline = time.monotonic() + 20
            while pairs() > world.size - 1 and time.monotonic() < deadline:
                world.comm.Iprobe()
            seen.pairs.append(world.comm.bcast(pairs()))
        return seen.pairs

    print(dpm.run(fn, schedule={1: 3, 2: 1, 3: 2}))
    """
    assert launcher.python(OBSERVE + script, n=1).stdout == "[0, 2, 0, 1]\n"


def test_the_programs_own_children_lose_nothing_with_or_without_dpm(launcher):
    """Each sends a last burst, and exits at once. The one with dpm pairs in the middle of it."""
    child = """
        import sys
        if sys.argv[1] == "dpm":
            import dpm
        from mpi4py import MPI
        parent = MPI.Comm.Get_parent()
        for number in range(200):
            parent.send(parent.recv() + 1, 0)
        for number in range(5000):
            parent.send(number, 0)
        parent.Disconnect()
    """
    script = """
    dpm.run(lambda world: None, size=2, leavers="park")
    info = MPI.Info.Create({"map_by": "slot:OVERSUBSCRIBE", "bind_to": "none"})
    for kind in "plain", "dpm":
        child = MPI.COMM_SELF.Spawn(sys.executable, [sys.argv[1], kind], 1, info)
        before = pairs()
        assert [child.sendrecv(number, 0) for number in range(200)] == list(range(1, 201))
        with open("/proc/net/unix") as sockets:
            print(pairs() > before, f"dpm-pair" in sockets.read() and sys.argv[2] == "True")
        assert [child.recv() for _ in range(5000)] == list(range(5000))
        child.Disconnect()
    time.sleep(0.5)
    """
    arguments = launcher.write(child, "child.py"), launcher.is_isolated
    done = launcher.python(OBSERVE + script, *arguments, n=1, env=launcher.library_path())
    assert done.stdout == "False False\nTrue False\n"
