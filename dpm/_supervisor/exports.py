"""The environment of a launch on several hosts. Launchers and Slurm would carry it in clear.

So they get only what they need themselves, and the rest sealed, for the starter to open.
"""

from collections.abc import Collection, Mapping

from dpm._base import mpi_library, networks, private_folder, sealing
from dpm._base.environment import is_own
from dpm._base.errors import SpawnError

# What the starter needs before it can open anything.
_FOR_STARTER = "PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE"
_FOR_LAUNCHERS = {"HOME", "USER", "LOGNAME", "SHELL", "PWD", "DPM_HOSTS", "DPM_SLURM_STEPS"}
_FOR_LAUNCHERS |= {"ARC", "JOB_ID", "NSLOTS", "PE_HOSTFILE"}  # Grid Engine's
_LAUNCHERS_FAMILIES = "I_MPI_", "MPIEXEC_", "HWLOC_", "SRUN_", "_SLURM_SPANK_", "LSF_", "SGE_"
_SLURMS_TOKEN = "SLURM_JWT"  # with which srun does not work


def public(environment: Mapping[str, str]) -> dict[str, str]:
    """Return what a launcher, or a command of Slurm's that passes on all, may have."""
    return {
        name: value
        for name, value in environment.items()
        if name in _FOR_STARTER
        or name in _FOR_LAUNCHERS
        or name.startswith(_LAUNCHERS_FAMILIES)
        or (is_own(name, is_far=True) and name != _SLURMS_TOKEN)
    }


def seal(
    environment: Mapping[str, str], is_through_slurm: bool, misleading: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the launcher's environment, without ``misleading``, and the names for it to export."""
    hidden = {*misleading, _SLURMS_TOKEN}
    shared = {
        name: value
        for name, value in environment.items()
        if name in hidden or not (is_own(name, is_far=True) or name in _FOR_STARTER)
    }
    try:
        pieces = sealing.seal_variables(shared, private_folder.key_file())
    except sealing.SealError as error:
        raise SpawnError(str(error)) from None
    # Only Open MPI over ssh keeps to the names, and the user's ssh may need any variable.
    is_by_ssh = not (is_through_slurm or networks.is_in_allocation())
    kept = environment if is_by_ssh and mpi_library.is_for_open_mpi() else public(environment)
    kept = {name: value for name, value in kept.items() if name not in hidden}
    # Of the variables that Hydra is told to export, it misses one that comes last of all.
    last = {} if mpi_library.is_for_open_mpi() else {"DPM_UNUSED": "1"}
    return kept | pieces | last, [*pieces, *(name for name in _FOR_STARTER if name in environment)]
