"""What the driver tells those who follow a run, such as the progress bar and the checkpoints."""

from collections.abc import Callable

from dpm._data.store import Store
from dpm._world.entry import Entry
from dpm._world.loops import Loops
from dpm._world.loops import Observer as LoopObserver

Repair = Callable[[], tuple[Store, int]]  # returns the store and the size to start again with


class Observer:
    """Each process has its own observers. They override the calls that concern them."""

    def begin(self) -> None:
        """This process has joined the run, as a member or parked."""

    def enter(self, entry: Entry, loops: Loops) -> LoopObserver | None:
        """An entry begins. Return what is to follow its steps, if anything."""

    def restore(self, source: str) -> None:
        """Fill the entry's store, if ``source`` is this observer's. Collective."""

    def leave(self) -> None:
        """All members have left the function, for whatever reason. Collective."""

    def certify(self) -> None:
        """The function has ended. Raise if its result cannot be trusted. Collective."""

    def hand_over(self, store: Store, strays: str | None) -> bool:
        """The function was left for another launch. Return whether that has the job. Collective."""
        return False

    def park(self) -> None:
        """A change has left this process outside the world."""

    def wait_parked(self) -> bool:
        """Wait for the job for a moment in place of the driver, and return whether it did."""
        return False

    def find_repair(self, error: BaseException) -> Repair | None:
        """Return a way for the run to go on after the error, if there is one."""

    def end(self) -> None:
        """This process has done its part, and only the outcome remains to be shared."""
