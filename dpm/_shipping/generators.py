"""Giving each call a stream of its own from a random generator that several calls are sent.

The first call gets the generator as it is. Each later one gets it seeded by its state and the
number of that use, so no draw depends on the batch or on the worker.
"""

import hashlib
import pickle
import sys
from typing import Any

_KINDS = {"Random", "Generator", "RandomState", "BitGenerator", "SeedSequence"}
_GLOBALS = {"random": "_inst", "numpy.random.mtrand": "_rand"}  # behind those modules' functions

_uses: dict[int, list[Any]] = {}  # by id, each generator that was sent, and how often
_most_kept = 64


def is_generator(kind: type) -> bool:
    homes = "random", "numpy.random", "torch._C"
    is_one = any(
        it.__name__ in _KINDS and str(it.__module__).startswith(homes) for it in kind.__mro__
    )
    return is_one and kind.__name__ != "SystemRandom"


def list_globals() -> dict[str, Any]:
    return {
        it: getattr(sys.modules[it], name) for it, name in _GLOBALS.items() if it in sys.modules
    }


def home_of(generator: Any) -> str | None:
    """Return the name of the module whose functions draw from it, if there is one."""
    return next((name for name, it in list_globals().items() if it is generator), None)


def find_global(home: str) -> Any:
    __import__(home)
    return list_globals()[home]


def count_use(generator: Any) -> int:
    """Return how often it has been sent before."""
    global _most_kept
    if len(_uses) > _most_kept:  # they have no weak references
        for key in [key for key, it in _uses.items() if sys.getrefcount(it[0]) <= 2]:
            del _uses[key]
        _most_kept = 2 * len(_uses) + 64
    record = _uses.setdefault(id(generator), [generator, -1])
    record[1] += 1
    return int(record[1])


def save(generator: Any) -> bytes:
    bits = getattr(generator, "bit_generator", generator)
    return pickle.dumps(bits.state if hasattr(bits, "spawn_key") else bits.__reduce__()[2])


def restart(generator: Any, pickled: bytes, use: int, index: int = 0) -> None:
    """Begin the stream of a use, and of the call with that index in it."""
    bits = getattr(generator, "bit_generator", generator)
    digest = hashlib.sha1(b"%b %d %d" % (pickled, use, index), usedforsecurity=False).digest()
    if hasattr(bits, "spawn_key"):  # a seed, of which only the children must differ
        skipped = int.from_bytes(digest[:4], "little") >> 1 if use or index else 0
        state = pickle.loads(pickled)
        bits.__init__(**state | {"n_children_spawned": state["n_children_spawned"] + skipped})
    elif not (use or index):
        bits.__setstate__(pickle.loads(pickled))
    elif hasattr(bits, "manual_seed"):
        bits.manual_seed(int.from_bytes(digest[:8], "little"))
    elif hasattr(bits, "seed"):
        bits.seed(digest if hasattr(bits, "getstate") else list(memoryview(digest).cast("I")))
    else:
        bits.__init__(int.from_bytes(digest, "little"))
