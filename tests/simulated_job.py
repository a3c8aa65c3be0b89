"""A job that is only a formula for its step time, so that hours of it take a moment."""

import math
import pickle
import random

from dpm._policies.consultant import Consultant
from dpm._policies.notes import Notes


def amdahl(parallel, serial):
    return lambda size, step: parallel / size + serial


def changing(at, before, after):
    return lambda size, step: (before if step < at else after)(size, step)


class SimulatedJob:
    """A growth comes after ``wait``, unless it is above ``most``.

    Each change stops it for ``pause``, and is like a handover: only the notes survive, pickled.
    """

    def __init__(self, policy, size, *, noise=0, spikes=0, pause=0.01, wait=0, seed=0, **limits):
        self.policy, self.size, self.pause, self.wait = policy, size, pause, wait
        self.noise, self.spikes, self.random = noise, spikes, random.Random(seed)
        self.most, self.refuses = limits.get("most", math.inf), limits.get("refuses", False)
        self.overrides = limits.get("overrides", {})  # a size by step
        self.now = self.node_seconds = 0.0
        self.changes = []  # the time, step and new size of each
        self.requests = []
        self._coming = None
        self._consultant = Consultant(policy, Notes(0.0, size, slots=size), self)
        self._consultant.notes.size_limit = limits.get("size_limit", 2**31 - 1)

    @property
    def sizes(self):
        return [size for _, _, size in self.changes]

    def seek(self, size):
        self.requests.append(size)
        wait = math.inf if size > self.most else self.wait * (size > self.size)
        is_dropped = size == self.size or (size > self.most and self.refuses)
        self._coming = None if is_dropped else (self.now + wait, size)

    def is_seeking(self):
        return self._coming is not None

    def _pass(self, seconds):
        self.now += seconds
        self.node_seconds += seconds * self.size

    def _change(self, size, step):
        self._pass(self.pause)
        self.size, self._coming = size, None
        self.changes.append((self.now, step, size))
        policy, notes = pickle.loads(pickle.dumps((self.policy, self._consultant.notes)))
        self._consultant = Consultant(policy, notes, self)
        self._consultant.resume(size, self.now, [self.pause])

    def loop(self, steps, step_seconds, name="main", is_endless=False):
        count = None if is_endless else steps
        self._consultant.open(name, 0, count, self.now)
        for step in range(steps):
            is_due = self._coming and self._coming[0] <= self.now
            if size := self.overrides.get(step) or (is_due and self._coming[1]):
                self._change(size, step)
                self._consultant.open(name, step, count, self.now)
            else:
                self._consultant.update(step, self.now)
            factor = self.random.lognormvariate(-(self.noise**2) / 2, self.noise)
            factor *= 10 if self.random.random() < self.spikes else 1
            self._pass(step_seconds(self.size, step) * factor)
        return self
