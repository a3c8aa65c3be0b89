"""The pause of a grow from 2 members to 4 with items by id, against what an expert would write.

Both partitions are random, and are made beforehand. A pause includes dpm's checks and copies.
The baselines move the same values between the same partitions, among processes that are all awake.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import dpm
import numpy as np
from harness import optional, race, report, seconds_each
from mpi4py import MPI

WORLD, GROWS = MPI.COMM_WORLD, 7


def make_shares(count: int, stride: int, mean_length: int) -> dict[int, Any]:
    """Return this process's ids, offsets and memory at each size."""
    shares = {}
    for size in 2, 4:
        everyone = np.random.default_rng(size).permutation(count)
        own = np.array_split(everyone, size)[WORLD.rank] if WORLD.rank < size else everyone[:0]
        offsets = np.append(0, np.cumsum(own % (2 * mean_length + 1))) if mean_length else None
        values = np.repeat(own, 1 if offsets is None else np.diff(offsets)).astype(float)
        shares[size] = own * stride, offsets, values
    return shares


def alternate(world: dpm.World) -> list[float]:
    ids, offsets, expected = world.context[world.size]
    values = world.cached(f"memory {world.size}", expected.copy)
    if offsets is None:
        world.items("x", lambda: ids, lambda: values, lambda it: np.copyto(values, it))
    else:
        world.items(
            "x", lambda: ids, lambda: (offsets, values), lambda it: np.copyto(values, it[1])
        )
    for step in world.steps(8 * GROWS + 8):
        assert values[-1] == expected[-1] + step
        values[:] = expected + step + 1
        time.sleep(0.01)
        world.comm.Barrier()
        if step % 4 == 3 and step < 8 * GROWS + 4:
            world.resize(6 - world.size)
    return [it.pause for it in world.history if it.new_size == 4][1:]


def swap(array: np.ndarray, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
    arrived = np.empty(received.sum(), array.dtype)
    WORLD.Alltoallv([array, sent], [arrived, received])
    return arrived


def sort_by_home(homes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sent, received = np.bincount(homes, minlength=WORLD.size), np.empty(WORLD.size, int)
    WORLD.Alltoall(sent, received)
    return np.argsort(homes.astype(np.uint8), kind="stable"), sent, received  # a radix sort


def by_numpy(old: np.ndarray, values: np.ndarray, new: np.ndarray, is_dense: bool) -> np.ndarray:
    """Each id has a home. Ids without gaps index a table there, and others are sorted."""
    order, sent, received = sort_by_home(old & 3)
    ids, held = swap(old[order], sent, received), swap(values[order], sent, received)
    order, sent, received = sort_by_home(new & 3)
    asked = swap(new[order], sent, received)
    if is_dense:
        table = np.empty(len(ids) + 1)
        table[ids >> 2] = held
        answers = table[asked >> 2]
    else:
        answers = np.empty(len(asked))
        answers[np.argsort(asked)] = held[np.argsort(ids)]
    moved = np.empty(len(new))
    moved[order] = swap(answers, received, sent)
    return moved


def by_petsc(petsc: Any, old: np.ndarray, values: np.ndarray, new: np.ndarray, count: int) -> Any:
    """Two star forests have the ids as roots, in even blocks."""
    block = count // WORLD.size
    roots, moved = np.empty(block), np.empty(len(new))
    for ids in old, new:
        forest, remote = petsc.SF().create(WORLD), np.empty((len(ids), 2), petsc.IntType)
        np.divmod(ids, block, out=(remote[:, 0], remote[:, 1]), casting="unsafe")
        forest.setGraph(block, None, remote)
        if ids is old:
            forest.reduceBegin(MPI.DOUBLE, values, roots, MPI.REPLACE)
            forest.reduceEnd(MPI.DOUBLE, values, roots, MPI.REPLACE)
        else:
            forest.bcastBegin(MPI.DOUBLE, roots, moved, MPI.REPLACE)
            forest.bcastEnd(MPI.DOUBLE, roots, moved, MPI.REPLACE)
        forest.destroy()
    return moved


def repartition(world: dpm.World) -> list[float]:
    """A second declaration makes the same move among members that stay."""

    def declare(ids: np.ndarray, values: np.ndarray) -> None:
        world.items("x", lambda: ids, lambda: values, lambda it: np.copyto(values, it))

    (old, _, values), (new, _, expected) = world.context[2], world.context[4]
    moved, seconds = np.zeros(len(new)), []
    for _ in range(GROWS + 1):
        declare(old, values)
        seconds.append(seconds_each(world.comm, lambda: declare(new, moved), 1))
        world.drop("x")
    assert np.array_equal(moved, expected)
    return seconds[1:]


def pauses(shares: dict[int, Any]) -> list[float]:
    return dpm.run(alternate, size=2, context=shares, result="all")


def compare(name: str, count: int, stride: int, petsc: Any) -> list[float]:
    shares = make_shares(count, stride, 0)
    (old, _, values), (new, _, expected) = shares[2], shares[4]
    peers: dict[str, Callable[[], Any]] = {
        "NumPy's sort and Alltoallv": lambda: by_numpy(old, values, new, stride == 1)
    }
    if petsc and stride == 1:
        peers["PETSc's star forest"] = lambda: by_petsc(petsc, old, values, new, count)
    assert all(np.array_equal(peer(), expected) for peer in peers.values())
    theirs, ours = race(list(peers.values()), 1, GROWS), pauses(shares)
    moves = dpm.run(repartition, context=shares, result="all")
    for peer, samples in zip(peers, theirs, strict=True):
        report(f"{name}: the move alone", moves, peer, samples, 0.5)
        report(f"{name}: a grow's whole pause", ours, peer, samples, 0.5)
    return ours


if __name__ == "__main__":
    petsc = optional("petsc4py.PETSc")
    million = compare("a million items", 10**6, 1, petsc)
    compare("a million items with gaps", 10**6, 1_000_003, petsc)
    if "quick" not in sys.argv:
        report("ten million items", pauses(make_shares(10**7, 1, 0)), "a million", million, 10)
    report("50 MB of ragged items", pauses(make_shares(125_000, 1, 50)), "the target", [0.1], 1)
