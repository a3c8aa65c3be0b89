"""The two processes that end a supervisor's Slurm jobs once it has gone. It needs nothing of dpm.

``lease_keeping.py renew FOLDER NAME SECONDS PID`` runs beside the supervisor, which is process PID
and its parent. It rewrites the lease, a file in the folder, until that or the supervisor has gone.

``lease_keeping.py hold FOLDER NAME SECONDS JOB`` is all that a job does which holds a node. It ends
when the lease has gone, or has not been rewritten for that many seconds while JOB, which is the
supervisor's or empty, was not suspended.

Whichever sees the end cancels all the jobs of that name, and so the queued ones too. A node that
cannot read the lease knows nothing of the supervisor, and cancels nothing.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

LEASE = "lease"
WAKE = signal.SIGURG  # which is harmless to a process that has only just started
_PR_SET_PDEATHSIG = 1
_RENEWALS, _LOOKS = 24, 60  # in the time that a lease lasts
_BLIND_LEASES = 30  # for which a node is held that cannot read the lease, if Slurm cannot tell
_PAUSED = "SUSPENDED", "STOPPED"
_CANCEL_PAUSES = 1, 2, 4, 8, 15, *[30] * 20  # while the controller does not answer


def _cancel_all(name: str) -> bool:
    command = ["scancel", f"--user={os.getuid()}", f"--name={name}"]
    return subprocess.run(command).returncode == 0


def _is_being_submitted(name: str) -> bool:
    """A supervisor that is killed can leave an sbatch under way."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_ours = process.stat().st_uid == os.getuid()
            if is_ours and f"\0--job-name={name}\0".encode() in (process / "cmdline").read_bytes():
                return True
    return False


def _rewrite(lease: Path) -> bool:
    """Return whether it is still there. A full or faltering disk may recover in time."""
    try:
        with lease.open("r+") as file:
            file.write(f"{time.time_ns():020}")
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def _renew(folder: Path, name: str, seconds: float, supervisor: int) -> None:
    # A scheduler signals every process, and the job needs its nodes while it saves.
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {WAKE})
    # The end of a pipe would not tell, because the supervisor's forks keep it open.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, WAKE, 0, 0, 0)
    while os.getppid() == supervisor and _rewrite(folder / LEASE):
        signal.sigtimedwait({WAKE}, seconds / _RENEWALS)
    # This comes first since it is quickest: Slurm kills what a batch job leaves running.
    shutil.rmtree(folder, ignore_errors=True)
    _cancel_all(name)
    for pause in _CANCEL_PAUSES:
        if not _is_being_submitted(name) and _cancel_all(name):
            break
        time.sleep(pause)
    shutil.rmtree(folder, ignore_errors=True)


def _state_of(job: str) -> str | None:
    """Return "" for a job that Slurm has forgotten, and None if it does not answer."""
    command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}"]
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode and "Invalid job id" not in done.stderr else done.stdout.strip()


def _look(lease: Path, file_system: int) -> bytes | None:
    """Return None if it has gone. Raises OSError if there is no telling."""
    try:
        return lease.read_bytes()
    except FileNotFoundError:
        if os.stat(lease.parent.parent).st_dev != file_system:  # it has been unmounted
            raise
        return None


def _watch(lease: Path, seconds: float, supervisors_job: str) -> bool:
    """Return whether the supervisor has surely gone.

    Counting looks needs no common clock, and forgives a file system that hangs for all.
    """
    last, unchanged, failed, file_system = b"", 0, 0, lease.stat().st_dev
    while unchanged < _LOOKS:
        time.sleep(seconds / _LOOKS)
        try:
            if (seen := _look(lease, file_system)) is None:
                break
            last, unchanged, failed = seen, unchanged + 1 if seen == last else 0, 0
        except OSError:
            failed += 1
        is_in_doubt = failed % _LOOKS == 0 if failed else unchanged in (_LOOKS * 3 // 4, _LOOKS)
        if is_in_doubt and supervisors_job:
            state = _state_of(supervisors_job)
            if state is None or state in _PAUSED:
                unchanged = 0
            elif state != "RUNNING":
                break
        elif failed >= _BLIND_LEASES * _LOOKS and not supervisors_job:
            return False
    return True


def _hold(folder: Path, name: str, seconds: float, supervisors_job: str) -> None:
    if not (folder / LEASE).exists():
        # The supervisor has gone, or this node does not share its folder and must not end the rest.
        sys.exit(f"dpm: there is no {folder / LEASE} on this node")
    # The supervisor sees this file come and go, and so need not keep asking the controller.
    sign = folder / os.environ["SLURM_JOB_ID"]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with contextlib.suppress(OSError):
            sign.touch()
        if not _watch(folder / LEASE, seconds, supervisors_job):
            sys.exit(f"dpm: this node can no longer read {folder / LEASE}")
    finally:
        with contextlib.suppress(OSError):
            sign.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    _cancel_all(name)


if __name__ == "__main__":
    role, folder, name, seconds, *rest = sys.argv[1:]
    if role == "renew":
        _renew(Path(folder), name, float(seconds), int(rest[0]))
    else:
        _hold(Path(folder), name, float(seconds), rest[0])
