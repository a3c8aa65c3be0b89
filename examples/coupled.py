"""An ocean and an atmosphere in one run, which trade processes: 3 + 1 in summer, 1 + 3 in winter.

Every member declares both fields, with an empty box for the other component's. Declaring them
again with other boxes moves them.
"""

from typing import Any

import dpm
import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

Field = NDArray[np.float64]
POINTS = 64
MIXING = {"ocean": 0.1, "air": 0.4}
FIRST = {"ocean": np.full(POINTS, 4.0), "air": 20 * np.sin(np.linspace(0, np.pi, POINTS))}


def divide(comm: MPI.Intracomm, oceans_share: float) -> tuple[str, dict[str, MPI.Intracomm], slice]:
    """Return this process's component, its communicators, and its part of that one's field."""
    if comm.size < 2:
        raise ValueError("the model needs a process for each component")
    count = min(max(round(oceans_share * comm.size), 1), comm.size - 1)
    name = "ocean" if comm.rank < count else "air"
    groups = dpm.handshake([name, "coupler"] if comm.rank in (0, count) else [name], comm)
    rank, size = groups[name].rank, groups[name].size
    return name, groups, slice(POINTS * rank // size, POINTS * (rank + 1) // size)


def advance(name: str, groups: dict[str, MPI.Intracomm], box: slice, part: Field) -> None:
    """Mix along a ring, and take up heat from the other component."""
    own, theirs = groups[name], None
    parts = own.gather(part)
    if coupler := groups.get("coupler"):
        theirs = coupler.sendrecv(np.concatenate(parts or []), 1 - coupler.rank)
    heating = 0.05 * (own.bcast(theirs)[box] - part)
    before, after = (own.rank - 1) % own.size, (own.rank + 1) % own.size
    left = own.sendrecv(part[-1], after, source=before)
    right = own.sendrecv(part[0], before, source=after)
    part += MIXING[name] * np.diff(part, 2, prepend=left, append=right) + heating


def declare(world: dpm.World, name: str, box: slice) -> Any:
    return world.array(name, POINTS, box=box, init=lambda *_: FIRST[name][box])


def simulate(world: dpm.World, days: int) -> Field | None:
    for season, oceans_share in ("summer", 0.75), ("winter", 0.25):
        name, groups, box = divide(world.comm, oceans_share)
        for comm in groups.values():
            world.own(comm)
        fields = {it: declare(world, it, box if it == name else slice(0, 0)) for it in FIRST}
        for _ in world.steps(days, name=season):
            advance(name, groups, box, fields[name].local)
    return fields["ocean"].gather()


if __name__ == "__main__":
    result = dpm.run(simulate, 20, schedule={("summer", 10): 4, ("winter", 10): 3})
    if result is not None:
        print(f"The warmest water is at {result.max():.4f} degrees")
