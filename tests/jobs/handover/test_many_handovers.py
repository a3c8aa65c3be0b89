"""Handovers in a row leak nothing."""

import faulthandler
import json

import psutil
import pytest
from network import PLATE
from support import DPM, all_gone, processes_with, wait_for


@pytest.mark.slow
@pytest.mark.parametrize(
    "listen", [["--listen", "host0", "--recover"], ["--listen", "off"]], ids=["tcp", "folder"]
)
def test_fifty_handovers(network, listen):
    def resources():
        files = network.inside("find", "/dev/shm", network.launcher.folder / "names").stdout
        supervisor = psutil.Process(network.job.pid)
        counts = supervisor.num_fds(), supervisor.num_threads(), len(files.splitlines())
        # The present launch gets its warm process only after a while.
        warm = [processes_with("cmdline", it) for it in ("_newcomers.warm", "dpm-stub\0--keep")]
        processes = set(network.launcher.processes()).difference(*warm)
        return (*counts, len(processes)), supervisor.memory_info().rss

    faulthandler.dump_traceback_later(600, exit=True)
    network.start(*DPM, "run", *listen, PLATE, "")
    assert network.next_world() == ["host0"]
    for number in range(1, 51):
        new, old = f"host{number % 2 + 1}", f"host{(number + 1) % 2 + 1}"
        network.dpm("host0", "resize", "plate", "--hosts", f"{new}:2")
        assert network.next_world() == [new, new]
        assert all_gone(network.processes_on(old), within=1)  # a tunnel ends after its process
        if number == 10:
            early, early_bytes = resources()
    wait_for(lambda: all(now <= then for now, then in zip(resources()[0], early, strict=True)))
    print(early, resources(), early_bytes)
    assert resources()[1] < early_bytes + 2e6
    assert len(json.loads(network.dpm("host0", "status", "plate", "--json"))["history"]) == 50
    assert network.finish().count("dpm: handed over") == 50
