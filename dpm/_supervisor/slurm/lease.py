"""The supervisor's side of the lease, without which no job holds a node. See lease_keeping.py."""

import contextlib
import os
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

from dpm._base import time_limits
from dpm._base.errors import Error
from dpm._supervisor import exports
from dpm._supervisor.slurm import commands, lease_keeping, records

_GRACES = 12  # that a lease lasts
_CANCEL_SECONDS = 10  # after which the cancelling goes on without the supervisor


class Lease:
    def __init__(self) -> None:
        self.job_name = f"dpm-{secrets.token_hex(6)}"
        self.folder = Path.cwd() / f".{self.job_name}"
        self.environment_file = self.folder / "environment"
        self._seconds = _GRACES * time_limits.grace_seconds()
        try:
            self.folder.mkdir(0o700)
            (self.folder / lease_keeping.LEASE).touch()
            # Without it, sbatch would send the whole environment to the controller, in clear.
            public = exports.public(commands.environment()).items()
            self.environment_file.write_bytes(os.fsencode("".join(f"{k}={v}\0" for k, v in public)))
        except OSError as error:
            raise Error(
                f"to get nodes from Slurm, dpm must write to the working directory, "
                f"{self.folder.parent}: {error.strerror}"
            ) from None
        self._renewer = self._start_renewer()

    def _command(self, role: str) -> list[str]:
        program = [sys.executable, "-I", "-S", lease_keeping.__file__]
        return [*program, role, str(self.folder), self.job_name, str(self._seconds)]

    def _start_renewer(self) -> subprocess.Popen[bytes]:
        quiet = subprocess.DEVNULL
        return subprocess.Popen(
            [*self._command("renew"), str(os.getpid())],
            env=commands.environment(),
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )

    def batch_script(self) -> str:
        command = [*self._command("hold"), records.own_job_in_full()]
        return f"#!/bin/sh\nexec {shlex.join(command)}\n"

    def signs(self) -> set[str]:
        """Return the folder's files. One is named after each job that is running."""
        try:
            return set(os.listdir(self.folder))
        except OSError:
            return set()

    def keep_renewed(self) -> None:
        if self._renewer.poll() not in (None, 0):
            self._renewer = self._start_renewer()

    def end(self) -> None:
        """Cancel all the jobs."""
        with contextlib.suppress(OSError):
            (self.folder / lease_keeping.LEASE).unlink()
        if self._renewer.poll() is not None:
            self._renewer = self._start_renewer()
        self._renewer.send_signal(lease_keeping.WAKE)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._renewer.wait(_CANCEL_SECONDS)
