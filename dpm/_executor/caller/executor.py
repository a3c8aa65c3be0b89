"""``dpm.Executor``: checking its arguments, and the methods of ``concurrent.futures``."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import math
import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dpm._base import checks, connections, environment, host_lists, loading, size_limit
from dpm._base.errors import Error, UsageError, from_code
from dpm._base.run_options import RUN_OPTIONS
from dpm._cluster.caller.ipython import hold_weakly
from dpm._executor import launched, parcels
from dpm._executor.caller import mapping
from dpm._executor.caller.futures import TaskFuture
from dpm._executor.caller.manager_link import ManagerLink
from dpm._executor.messages import Settings
from dpm._supervisor import registry, schedulers

if TYPE_CHECKING:
    from dpm._executor.caller.ledger import Ledger

_T = TypeVar("_T")
_RETRIES = 2

_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()  # their threads hold the open ones


def _finish(ledger: Ledger) -> None:
    ledger.close()
    try:
        ledger.wait()
    except KeyboardInterrupt:
        ledger.abort()
        raise


def _finish_all() -> None:
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for ledger in [it for it in _ledgers if it.pid == os.getpid()]:
        if is_interrupted:
            ledger.abort()
        _finish(ledger)
    launched.dismiss()


atexit.register(_finish_all)


def _optional(value: Any, what: str, least: int) -> int | None:
    return None if value is None else checks.integer(value, what, least)


def _default_name() -> str:
    script = getattr(sys.modules["__main__"], "__file__", None)
    return RUN_OPTIONS.script_name or registry.name_from(Path(script or "executor").stem)


def _usable_cpus() -> set[int]:
    """A launcher binds a lone process to one core, which its workers should not inherit."""
    own = os.sched_getaffinity(0)
    return own if loading.is_singleton() else own | os.sched_getaffinity(os.getppid())


class Executor(concurrent.futures.Executor):
    """A pool of worker processes that can grow and shrink while it works.

    Args:
        max_workers: The number of workers; by default one for each slot.
        min_workers: Start with that many, grow while tasks wait, and let idle workers go.
        ranks: The processes of each worker, which all run the task.
        hosts: Where workers may be, as in "a:4,b:4"; by default the allocation, or this host.
        slurm: True, or flags for sbatch, to get nodes from Slurm and give them back.
        retries: How often a task is run again after its worker has died. By default twice,
            but never if it had begun to append to a file.
        max_tasks_per_child: After that many tasks a worker is replaced.
        initializer: Called with ``initargs`` in each new worker.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        min_workers: int | None = None,
        ranks: int = 1,
        hosts: str | Iterable[str] | None = None,
        slurm: bool | str | None = None,
        retries: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
    ) -> None:
        most = _optional(max_workers, "max_workers", 1)
        least = _optional(min_workers, "min_workers", 0)
        if most and least and least > most:
            raise ValueError(f"min_workers is {least}, which is above max_workers of {most}")
        self._ranks = ranks = checks.integer(ranks, "ranks", 1)
        self._retries = _RETRIES if retries is None else checks.integer(retries, "retries", 0)
        self._most_tasks = _optional(max_tasks_per_child, "max_tasks_per_child", 1) or 0
        if initializer is not None:
            checks.function(initializer, "initializer")
        listed = host_lists.parse(() if hosts is None else hosts)
        sbatch_args = schedulers.read_slurm_argument(slurm, listed)

        groups = launched.gather(ranks, has_own_hosts=bool(listed) or sbatch_args is not None)
        cpus = _usable_cpus()
        if groups and self._most_tasks:
            raise UsageError(
                "the launcher's processes cannot be replaced, as max_tasks_per_child asks. Run the "
                "script with plain python"
            )
        if groups:
            most = min(most or len(groups), len(groups))
            least = least and min(least, most)
            listed = host_lists.parse(map(host_lists.spell, groups))
        else:
            listed = schedulers.by_host_names(listed) or schedulers.allocated_cpus()
            if sbatch_args is not None and not (most or listed):
                raise ValueError("with slurm=, give max_workers: there are no slots to count yet")
            most = most or max((sum(listed.values()) or len(cpus)) // ranks, least or 1)
        self._hosts = None if groups or sbatch_args is not None else listed
        self._check_size(most)
        connections.require_reach(host_lists.far(listed))

        name = RUN_OPTIONS.name or _default_name()
        is_near = sbatch_args is None and not host_lists.far(listed)
        threads = environment.share_threads(listed, most * ranks) if is_near else 1
        variables = environment.threads_for(os.environ, threads) | host_lists.name_nodes(listed)
        link = ManagerLink(name, variables, cpus, is_near and ranks == 1 and not groups)
        try:  # these load while the manager starts
            from dpm._executor.caller.ledger import Ledger
            from dpm._executor.caller.packing import TaskPacker

            packer = TaskPacker(initializer, tuple(initargs))
        except BaseException:
            link.close()
            link.wait()
            raise
        setup, packer.setup = pickle.dumps((retries is None, packer.setup)), b""
        fields = name, RUN_OPTIONS.name is not None, least, most, ranks, listed, sbatch_args, groups
        settings = Settings(*fields, self._most_tasks)
        link.tell(settings, setup)
        self._ledger = ledger = Ledger(link, settings, packer, is_near and not groups)
        _ledgers.add(ledger)
        hold_weakly(type(self))
        weakref.finalize(self, ledger.close).atexit = False
        try:
            ledger.opened.wait()
            if groups and ledger.link.address:
                launched.call_up(ledger.link.address, ranks, ledger)
            ledger.started.wait()
            if ledger.broken and ledger.broken.code:
                raise from_code(ledger.broken.code, ledger.broken.reason)
        except BaseException:
            ledger.abort()
            ledger.wait()
            raise

    def _check_size(self, size: int) -> None:
        if self._hosts is not None:
            size_limit.check_size(size * self._ranks, self._hosts)

    @property
    def _max_workers(self) -> int:
        """Dask and others read this of the standard library's executors."""
        return self._ledger.most

    @property
    def size(self) -> int:
        """The number of workers at present."""
        with contextlib.suppress(Error):  # it has ended
            return int(self._ledger.link.ask({"ask": "status"})["size"])
        return 0

    def resize(self, size: int) -> None:
        """Change the number of workers, and wait for that. One that leaves finishes its task."""
        size = checks.integer(size, "size", 1)
        self._check_size(size)
        self._ledger.require_open()
        self._ledger.link.ask({"ask": "resize", "size": size})

    def submit(
        self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[_T]:
        """Have a worker call ``fn(*args, **kwargs)``, and return the future of its result."""
        ledger = self._ledger
        packer, future = ledger.require_open(), TaskFuture(ledger)
        style, item = (
            (parcels.WITH_KEYWORDS, (args, kwargs)) if kwargs else (parcels.ARGUMENTS, args)
        )
        try:
            items = packer.pack_call(fn, item)
        except Exception as error:
            future.set_exception(error)
            return future
        with ledger.lock:
            ledger.require_open()
            ledger.link.output.follow_caller()
            ledger.enter(future, items, range(1), self._retries, style, 0, 0.0)
        return future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        unordered: bool = False,
        progress: bool = False,
    ) -> Iterator[_T]:
        """Return an iterator like ``map(fn, *iterables)``, whose calls are made by the workers.

        Args:
            timeout: Seconds from now, after which waiting for a result raises TimeoutError.
            chunksize: The calls that go to a worker together; by default as suits their speed.
            buffersize: The most items to take beyond the results that were read; by default all.
            unordered: Yield the results as they come.
            progress: Show a progress bar.
        """
        is_one = len(iterables) == 1
        items = iter(iterables[0]) if is_one else zip(*iterables, strict=False)
        style = parcels.ONE_ARGUMENT if is_one else parcels.ARGUMENTS
        return self._map(fn, items, style, timeout, chunksize, buffersize, unordered, progress)

    def starmap(
        self,
        fn: Callable[..., _T],
        iterable: Iterable[Iterable[Any]],
        timeout: float | None = None,
        chunksize: int | None = None,
        *,
        buffersize: int | None = None,
        unordered: bool = False,
        progress: bool = False,
    ) -> Iterator[_T]:
        """Like ``map``, but each item holds the arguments of one call."""
        items, style = map(tuple, iterable), parcels.ARGUMENTS
        return self._map(fn, items, style, timeout, chunksize, buffersize, unordered, progress)

    def _map(
        self,
        fn: Callable[..., _T],
        items: Iterator[Any],
        style: int,
        timeout: float | None,
        chunksize: int | None,
        buffersize: int | None,
        unordered: bool,
        progress: bool,
    ) -> Iterator[_T]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        chunksize = _optional(chunksize, "chunksize", 1)
        buffersize = _optional(buffersize, "buffersize", 1)
        # Ranks could not agree where a batch ends, and a death in one makes calls run again.
        if self._ranks > 1 or (not chunksize and (self._most_tasks or not self._retries)):
            chunksize = 1
        options = mapping.Options(
            style, self._retries, chunksize, buffersize, not unordered, progress, deadline
        )
        self._ledger.link.output.follow_caller()
        return mapping.Mapping(self._ledger, fn, items, options).results(self)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the workers once those that were submitted are done."""
        ledger = self._ledger
        if ledger.pid != os.getpid():
            return
        ledger.close()
        if cancel_futures:
            ledger.cancel_waiting()
        if wait:
            _finish(ledger)

    def __exit__(self, kind: Any, error: Any, frames: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._ledger.abort()
        self.shutdown()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an executor cannot be pickled, so its tasks cannot use it")

    def __repr__(self) -> str:
        return f"<dpm.Executor {self._ledger.link.name!r} of size {self.size}>"
