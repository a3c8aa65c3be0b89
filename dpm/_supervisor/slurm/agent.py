"""Stands in for ssh, so that one mpiexec can span several Slurm jobs. It needs nothing of dpm.

``agent.py [OPTION...] HOST WORD...`` runs the words by a shell on the host, as a step of its job.
"""

import json
import os
import sys

STEPS = "DPM_SLURM_STEPS"  # by host, the flags for srun that lead there
_WAY_TO_CONTROLLER = "SLURM_CONF", "SLURM_CONF_SERVER"


def _become_step(host: str, line: str) -> None:
    steps = json.loads(os.environ.pop(STEPS))
    # Open MPI may drop the domain.
    names = [name for name in steps if host in (name, name.partition(".")[0])]
    if not names:
        sys.exit(f"dpm: {host} is not among the nodes that Slurm has given this job")
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _WAY_TO_CONTROLLER
        or not name.startswith(("SLURM_", "SLURMD_", "SRUN_", "SLINGSHOT_"))
    }
    where = [*steps[names[0]], "--nodes=1", "--ntasks=1"]
    how = ["--overlap", "--whole", "--mpi=none", "--cpu-bind=none", "--input=none", "--quiet"]
    environment["SLURM_OVERLAP"] = "1"
    os.execvpe("srun", ["srun", *where, *how, "bash", "-c", f"trap '' TERM; {line}"], environment)


if __name__ == "__main__":
    words = sys.argv[1:]
    while words[0].startswith("-"):
        del words[0]
    if words[1:] == ["echo $SHELL"]:  # Open MPI asks for which shell to write its command
        print("/bin/bash")
    else:
        _become_step(words[0], " ".join(words[1:]))
