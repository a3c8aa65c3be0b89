"""Which environment variables go along to a new job, to a new process, and to another host."""

import importlib
import os
from collections.abc import Mapping

from dpm._base import host_lists, loading, size_limit

# A launcher describes a process's job in variables that start with _LAUNCHERS. Those that start
# with _SETTINGS may be the user's instead, unless _JOBS_SETTINGS has them.
_LAUNCHERS: tuple[str, ...]
_LAUNCHERS = ("OMPI_", "OPAL_", "ORTE_", "PMI_", "PMIX_", "PRTE_", "HYDRA_", "DPM_SPAWNED_")
_LAUNCHERS += "I_MPI_INFO_", "I_MPI_PIN_MAPPING", "I_MPI_PIN_INFO", "I_MPI_HYDRA_UUID"
_SETTINGS = ("OMPI_MCA_", "OMPI_ALLOW_", "PMIX_MCA_", "PRTE_MCA_", "PRTE_ALLOW_", "OPAL_PREFIX")
_JOBS_SETTINGS = ("ess", "orte_", "pmix", "initial_wdir", "num_procs", "shmem_RUNTIME", "cpu_type")
_HOSTS_OWN = {"HOST", "HOSTNAME", "TMPDIR", "DISPLAY", "XDG_RUNTIME_DIR", "KRB5CCNAME"}
_HOSTS_OWN |= {f"{maker}_VISIBLE_DEVICES" for maker in ("CUDA", "NVIDIA", "ROCR", "HIP")}
_HOSTS_OWN |= {"GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"}
_HOSTS_FAMILIES = "SSH_", "DBUS_", "SLURM_", "SLURMD_", "PBS_", "LSB_", "SLINGSHOT_"
# The same for every job, so that a set of strings has one order in all its processes and launches.
HASH_SEED = {"PYTHONHASHSEED": "1"}
# OpenBLAS, MKL, BLIS and PyTorch all heed the first. The second shows that dpm has set it.
_THREADS, _CHOSEN_THREADS = "OMP_NUM_THREADS", "DPM_THREADS"
_USERS_THREADS = "OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"


def is_own(name: str, is_far: bool) -> bool:
    """Whether a new process keeps its own value of a variable, not the owner's."""
    return name.startswith(_LAUNCHERS) or (
        is_far and (name in _HOSTS_OWN or name.startswith(_HOSTS_FAMILIES))
    )


def for_new_job() -> dict[str, str]:
    """Return this process's environment, less its part in any job."""
    is_singleton = loading.is_singleton()
    return HASH_SEED | {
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


def share_threads(hosts: host_lists.Hosts, count: int) -> int:
    """Return the threads for each of that many processes. A far host's cores are not known."""
    for_each_slot = int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
    if host_lists.far(hosts):
        return max(for_each_slot * sum(hosts.values()) // max(count, sum(hosts.values())), 1)
    cores = min(size_limit.count_cores(), int(os.environ.get("SLURM_CPUS_ON_NODE", 1 << 30)))
    return max(cores // max(count, 1), 1)


def may_choose_threads(environment: Mapping[str, str]) -> bool:
    is_unset = environment.get(_THREADS) == environment.get(_CHOSEN_THREADS)
    return is_unset and environment.keys().isdisjoint(_USERS_THREADS)


def threads_for(environment: Mapping[str, str], threads: int) -> dict[str, str]:
    """Return the variables to add, which are none if the user has chosen."""
    names = (_THREADS, _CHOSEN_THREADS) if may_choose_threads(environment) else ()
    return dict.fromkeys(names, str(threads))


def limit_threads(threads: int) -> None:
    """Change dpm's choice in a process whose libraries may be loaded already."""
    if os.environ.get(_CHOSEN_THREADS) != str(threads) and may_choose_threads(os.environ):
        os.environ |= threads_for(os.environ, threads)
        importlib.import_module("threadpoolctl").threadpool_limits(threads)
