"""How the manager's process begins. It forks this host's foreman, so that both load at once."""

import json
import os
import resource
import signal
import sys

from dpm._executor.manager.early_foreman import EarlyForeman
from dpm._executor.messages import VARIABLE
from dpm._supervisor import reaper


def _be_foreman(manager: int, pipe: int) -> None:
    reaper.keep_fork(manager)
    from dpm._executor.worker import foreman

    with open(pipe) as file:
        os.environ[VARIABLE] = file.read()
    if os.environ[VARIABLE]:
        foreman.main()


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    descriptors, cpus, has_near_workers = json.loads(sys.argv[1])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    os.sched_setaffinity(0, cpus)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # it has a socket for each worker
    early, manager = None, os.getpid()
    if has_near_workers:
        read, write = os.pipe()
        if not (pid := os.fork()):
            for descriptor in *descriptors, write:
                os.close(descriptor)
            return _be_foreman(manager, read)
        os.close(read)
        early = EarlyForeman(pid, write)
    from dpm._executor.manager.main import manage

    manage(descriptors, early)
    if early:
        early.terminate()
        early.poll(0)
    os._exit(0)  # its threads wait for ever
