"""``world.once``: rank 0's result of a function that is called once in the job's life."""

from collections.abc import Callable
from typing import Any

from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library, payloads
from dpm._data import packing
from dpm._data.datum import Datum
from dpm._data.kind import Kind, Scope


class Results(Kind[bytes]):
    """Each result, pickled."""

    noun = "once"

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[str, Datum] = {}

    def whole(self, job: _core.Job, name: str) -> Any:
        return payloads.loads(self[name])

    def pack(self, is_for_move: bool) -> list[Datum]:
        """A result never changes, so its digest lets snapshots share one copy."""
        known, self._packed = self._packed, {}
        for name, pickled in self.items():
            if name not in known or known[name][3] is not pickled:
                known[name] = packing.of_bytes(self.noun, name, pickled, packing.digest_of(pickled))
            self._packed[name] = known[name]
        return list(self._packed.values())

    def unpack(self, job: _core.Job, data: list[Datum]) -> None:
        self.update({name: pickled for _, _, name, pickled, _ in data})


KIND = Results


def _pickle_result(job: _core.Job, name: str, value: Any) -> bytes:
    kept, what = value if job.rank == 0 else None, f"the value of once({name!r})"
    pickled = checks.checked(job, "once", lambda: exact_pickles.dumps(kept, what))
    checks.agree(job, f"once({name!r})")
    return pickled


def declare(scope: Scope, name: Any, fn: Callable[[], Any], around: Callable[[Any], Any]) -> Any:
    """``around(fn)`` gives a context for the one call."""
    job, results = scope.job, scope.data[Results]
    if not (isinstance(name, str) and name in results):

        def parse() -> None:
            checks.function(fn, f"fn of once({checks.text(name, 'the name of once')!r})")

        checks.checked(job, "once", parse)
        checks.agree(job, f"once({name!r})")
        with around(fn):
            value = fn()
        results[name] = mpi_library.share_bytes(job.inner, _pickle_result(job, name, value))
    # A fresh copy each time, so that survivors and newcomers see the same.
    return payloads.loads(results[name])
