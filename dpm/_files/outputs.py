"""What a job knows of its files. It travels with the store."""

import functools
import os
from dataclasses import dataclass, field
from typing import Any

from dpm import _core
from dpm._base import mpi_library
from dpm._files import appended, audit, inputs, protection
from dpm._files.appended import Journal, Marks
from dpm._files.protection import Protection

_COUNT = range(2**63)
FORM = {  # in a manifest
    "since": float,
    "until": float,
    "remade": {str: _COUNT},
    "exposed": [str],
    "appended": {str: {"bytes": _COUNT, "ends": str}},
    "opened": [str],
    "inputs": {str: str},
    "step_inputs": {str: str},
}


@dataclass
class News:
    """What one member has seen since the members last shared it. The fields are as in Outputs."""

    remade: dict[str, int] = field(default_factory=dict)
    exposed: set[str] = field(default_factory=set)
    appended: Marks = field(default_factory=dict)
    opened: dict[str, float] = field(default_factory=dict)
    read: inputs.Digests = field(default_factory=dict)
    read_in_steps: inputs.Digests = field(default_factory=dict)


@dataclass
class Outputs:
    since: float = 0.0  # when the job began, by the clock of files
    home: str = ""  # the working directory then
    checkpoints: str | None = None  # their directory
    launch_journal: str | None = None  # under --recover, the file of one that spans its launches
    until: float = 0.0  # when this member last paused for a change or a save
    remade: dict[str, int] = field(default_factory=dict)  # as in a Protection
    exposed: set[str] = field(default_factory=set)  # written by steps, where the set-up destroys
    appended: Marks = field(default_factory=dict)  # as of then
    # By world.open, each with the `since` of its job. That is 0 for a cluster's cell.
    opened: dict[str, float] = field(default_factory=dict)
    read: inputs.Digests = field(default_factory=dict)  # outside the steps
    read_in_steps: inputs.Digests = field(default_factory=dict)
    accepted_at: float = 0.0  # when resume="changed" last took the inputs as they were
    accepts_inputs: bool = False  # that are new since the save, as after resume="changed"
    news: News = field(default_factory=News)

    @property
    def checkpoint_journal(self) -> Journal | None:
        return Journal(f"{self.checkpoints}/dpm.appended", self.home) if self.checkpoints else None

    def journals(self) -> list[Journal]:
        """The first serves a recovery, and the last a resume."""
        of_launch = Journal(self.launch_journal, self.home) if self.launch_journal else None
        return [it for it in (of_launch, self.checkpoint_journal) if it]

    @property
    def input_date(self) -> float:
        """A later file is the job's own, or has come while it ran."""
        return max(self.since, self.accepted_at)

    def accept_inputs(self) -> None:
        """Take each as it now is."""
        self.read, self.accepts_inputs, self.accepted_at = {}, True, protection.now()
        self.read_in_steps = {}

    def has_opened(self, path: str) -> bool:
        return self.opened.get(path) in (0, self.since)

    def has_grown(self, path: str) -> bool:
        """Whether that appended file has more than the set-up makes."""
        return self.appended[path][0] > self.remade.get(path, 0)

    def protection(self) -> Protection:
        grown = filter(self.has_grown, self.appended)
        return Protection(self.since, self.remade, self.until, {*self.exposed, *grown})

    @property
    def has_news(self) -> bool:
        return any(vars(self.news).values())

    def share(self, job: _core.Job, has_any_news: bool = True) -> None:
        """Make these alike on all members, which have paused. Collective."""
        self.until, self.exposed, self.accepts_inputs = protection.latest_date(), set(), False
        if not has_any_news:
            return
        with audit.alone():
            own, self.news = self.news, News()
        marks, read, in_steps = Marks(), inputs.Digests(), inputs.Digests()
        for news in mpi_library.wrap(job.inner).allgather(own):
            self.remade |= {it: max(n, self.remade.get(it, 0)) for it, n in news.remade.items()}
            # The last member to flush a file has seen all of it.
            marks |= {it: max(mark, marks.get(it, mark)) for it, mark in news.appended.items()}
            self.exposed |= news.exposed
            self.opened |= news.opened
            inputs.merge(read, news.read)
            inputs.merge(in_steps, news.read_in_steps)
        self.appended |= marks
        self.read_in_steps |= in_steps
        self.read |= {
            name: inputs.ANY if os.path.realpath(name) in self.remade else digest
            for name, digest in read.items()
        }

    def describe(self) -> dict[str, Any]:
        marks = self.appended.items()
        portable = functools.partial(appended.portable, home=self.home)
        return {
            "since": self.since,
            "until": self.until,
            "remade": {portable(path): size for path, size in self.remade.items()},
            "exposed": sorted(map(portable, self.exposed)),
            "appended": {portable(it): {"bytes": n, "ends": ends} for it, (n, ends) in marks},
            "opened": [
                portable(path) for path, since in self.opened.items() if since == self.since
            ],
            "inputs": {portable(path): digest for path, digest in self.read.items()},
            "step_inputs": {portable(path): it for path, it in self.read_in_steps.items()},
        }

    def adopt(self, saved: dict[str, Any]) -> None:
        """Go on from what ``describe`` has returned."""
        full, marks = functools.partial(os.path.join, self.home), saved["appended"].items()
        self.since, self.until = saved["since"], saved["until"]
        self.remade = {full(path): size for path, size in saved["remade"].items()}
        self.read = {full(path): digest for path, digest in saved["inputs"].items()}
        self.read_in_steps = {full(path): it for path, it in saved["step_inputs"].items()}
        self.exposed = set(map(full, saved["exposed"]))
        self.appended = {full(path): (it["bytes"], it["ends"]) for path, it in marks}
        self.opened = dict.fromkeys(map(full, saved["opened"]), self.since) | {
            path: since for path, since in self.opened.items() if not since
        }
