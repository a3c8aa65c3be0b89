"""Which environment variables go along to a new job, to a new process, and to another host."""

import os
from collections.abc import Mapping

from dpm._base import loading

# A launcher describes a process's job in variables that start with _LAUNCHERS. Those that start
# with _SETTINGS may be the user's instead, unless _JOBS_SETTINGS has them.
_LAUNCHERS = ("OMPI_", "OPAL_", "ORTE_", "PMI_", "PMIX_", "PRTE_", "HYDRA_", "DPM_SPAWNED_")
_SETTINGS = ("OMPI_MCA_", "OMPI_ALLOW_", "PMIX_MCA_", "PRTE_MCA_", "PRTE_ALLOW_", "OPAL_PREFIX")
_JOBS_SETTINGS = ("ess", "orte_", "pmix", "initial_wdir", "num_procs", "shmem_RUNTIME", "cpu_type")
_HOSTS_OWN = {"HOST", "HOSTNAME", "TMPDIR", "DISPLAY", "XDG_RUNTIME_DIR", "KRB5CCNAME"}
_HOSTS_OWN |= {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}
_HOSTS_FAMILIES = "SSH_", "DBUS_", "SLURM_", "SLURMD_", "PBS_", "LSB_"


def is_own(name: str, is_far: bool) -> bool:
    """Whether a new process keeps its own value of a variable, not the owner's."""
    return name.startswith(_LAUNCHERS) or (
        is_far and (name in _HOSTS_OWN or name.startswith(_HOSTS_FAMILIES))
    )


def for_new_job() -> dict[str, str]:
    """Return this process's environment, less its part in any job."""
    is_singleton = loading.is_singleton()
    return {
        name: value
        for name, value in os.environ.items()
        if name != "DPM_HOSTS"
        and (
            is_singleton
            or not name.startswith(_LAUNCHERS)
            or (
                name.startswith(_SETTINGS)
                and not name.removeprefix("OMPI_MCA_").startswith(_JOBS_SETTINGS)
            )
        )
    }


def to_export(environment: Mapping[str, str]) -> list[str]:
    """Name what other hosts get. mpiexec takes its own settings there by itself."""
    return [name for name in environment if name.isidentifier() and not is_own(name, is_far=True)]
