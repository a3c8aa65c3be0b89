"""Stands in for ssh, so that one mpiexec can span several Slurm jobs. It needs nothing of dpm.

``agent.py [OPTION...] HOST WORD...`` runs the words by a shell on the host, as a step of its job.
"""

import os
import sys

JOBS = "DPM_SLURM_JOBS"  # as in a=17,b=18
_WAY_TO_CONTROLLER = "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"


def _become_step(host: str, line: str) -> None:
    jobs = dict(entry.split("=") for entry in os.environ[JOBS].split(","))
    # Open MPI may drop the domain.
    names = [name for name in jobs if host in (name, name.partition(".")[0])]
    if not names:
        sys.exit(f"dpm: {host} is not among the nodes that Slurm has given this job")
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _WAY_TO_CONTROLLER or not name.startswith(("SLURM_", "SLURMD_", "SRUN_"))
    }
    where = [f"--jobid={jobs[names[0]]}", f"--nodelist={names[0]}", "--nodes=1", "--ntasks=1"]
    how = ["--overlap", "--whole", "--mpi=none", "--cpu-bind=none", "--input=none", "--quiet"]
    environment["SLURM_OVERLAP"] = "1"
    os.execvpe("srun", ["srun", *where, *how, "bash", "-c", f"trap '' TERM; {line}"], environment)


if __name__ == "__main__":
    words = sys.argv[1:]
    while words[0].startswith("-"):
        del words[0]
    _become_step(words[0], " ".join(words[1:]))
