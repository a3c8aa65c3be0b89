"""Three hosts for a test, which are network namespaces with different clocks."""

import functools
import json
import shlex
import subprocess

from support import DPM, ROOT

HOSTS = ROOT / "tests/hosts.sh"
PLATE = ROOT / "tests/plate.py"


@functools.cache
def can_make_hosts():
    return subprocess.run([HOSTS, HOSTS, "--ssh", "host1", "true"]).returncode == 0


class Network:
    """Three hosts, which last as long as the command that runs on host0."""

    def __init__(self, launcher):
        self.launcher = launcher
        self.settings = {}

    def start(self, *words, **env):
        self.job = self.launcher.start([HOSTS, *words], env=self.settings | env)

    def run(self, *words, status=0, **env):
        self.start(*words, **env)
        return self.launcher.finish(self.job, status)

    def next_world(self):
        """The launcher's complaints come on the same stream."""
        line = next((line for line in self.job.stdout if line.startswith("host")), None)
        assert line, self.job.stderr.read()
        return line.split()

    def inside(self, *words):
        command = [
            "nsenter",
            f"--target={self.job.pid}",
            "--net",
            "--mount",
            "--uts",
            *words,
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=100)

    def dpm(self, host, *words, status=0):
        names = self.launcher.environment()["DPM_DIR"]
        command = shlex.join(map(str, ["env", f"DPM_DIR={names}", *DPM, *words]))
        shell = ["sh", "-c"] if host == "host0" else [HOSTS, "--ssh", host]
        done = self.inside(*shell, command)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def pids(self, host=None):
        members = json.loads(self.dpm("host0", "status", "plate", "--json"))["members"]
        return [member["pid"] for member in members if host in (None, member["host"])]

    def processes_on(self, host):
        return self.inside("ip", "netns", "pids", host).stdout.split()

    def finish(self):
        (self.launcher.folder / "stop").touch()
        rest = self.job.stdout.read()
        done = self.launcher.finish(self.job)
        assert rest.split()[-1:] == ["right"], rest + done.stderr
        return done.stderr
