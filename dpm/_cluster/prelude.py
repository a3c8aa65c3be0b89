"""What brings a new member up to date. The caller keeps a copy, for a restart."""

from dataclasses import dataclass, field

from dpm._cluster.messages import Cell, Put, Update


@dataclass
class Prelude:
    steps: list[Cell | Put] = field(default_factory=list)  # set-up code and values, in order
    definitions: dict[str, bytes] = field(default_factory=dict)  # the caller's latest
    update: Update | None = None  # the latest

    def add(self, done: Cell | Put) -> None:
        """Take account of a command that has succeeded."""
        if isinstance(done, Put):
            self.drop(done.key)
            self.steps.append(done)
            return
        self.definitions |= done.definitions
        cell = done._replace(definitions={})
        for i, old in enumerate(self.steps):
            if isinstance(old, Cell) and (
                old.key == cell.key or (cell.is_setup and old.source == cell.source)
            ):
                self.steps[i : i + 1] = [cell] * cell.is_setup
                return
        self.steps += [cell] * cell.is_setup

    def drop(self, key: str) -> None:
        self.steps = [step for step in self.steps if step.key != key]
