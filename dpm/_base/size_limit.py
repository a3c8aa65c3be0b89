"""The limit on a size that is typed in the shell or a notebook. The core has a wider one."""

import os

_PROCESSES_PER_CORE, _LEAST_LIMIT = 4, 16


def count_cores() -> int:
    return len(os.sched_getaffinity(os.getppid()) | os.sched_getaffinity(0))


def check_size(size: int, hosts: dict[str, int], present: int = 0, cores_each: int = 0) -> None:
    """Refuse what is most likely a typo. A job may always use its slots, and those ``present``."""
    cores = (cores_each or count_cores()) * max(len(hosts), 1)
    present = max(present, sum(hosts.values()))
    text = os.environ.get("DPM_MAX_SIZE")
    if text is not None and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"DPM_MAX_SIZE must be a positive integer, not {text!r}")
    limit = max(int(text) if text else max(_PROCESSES_PER_CORE * cores, _LEAST_LIMIT), present)
    if size > limit:
        raise ValueError(
            f"{size} processes are above the limit of {limit} for {cores} cores. If you mean it, "
            f"raise the limit by setting DPM_MAX_SIZE={size} in the environment"
        )
