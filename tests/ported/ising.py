"""Ising chains at several temperatures, with a hand-made cache of Boltzmann factors."""

import logging
import math

import numpy as np

log = logging.getLogger("ising")
TEMPERATURES = np.linspace(1, 3, 6)
_factors = {}


def boltzmann(change, temperature):
    key = change, temperature
    if key not in _factors:
        _factors[key] = math.exp(-change / temperature)
    return _factors[key]


def sweep(spins, temperature, rng):
    accepted = 0
    for i in range(len(spins)):
        change = 2 * int(spins[i]) * int(spins[i - 1] + spins[(i + 1) % len(spins)])
        if rng.random() < boltzmann(change, float(temperature)):
            spins[i] *= -1
            accepted += 1
    return accepted


def plain(comm):
    mine = np.array_split(range(6), comm.size)[comm.rank]
    spins, accepted = np.ones((len(mine), 16), int), 0
    for step in range(12):
        for row, chain in enumerate(mine):
            accepted += sweep(spins[row], TEMPERATURES[chain], np.random.default_rng([step, chain]))
        log.debug("sweep %d", step)
    return comm.allreduce(accepted), comm.allreduce(spins.sum())


def ported(world):
    spins = world.array("spins", (6, 16), int, init=lambda a, b: np.ones((b - a, 16), int))
    world.scratch("_factors")
    accepted = world.tally("accepted")
    for step in world.steps(12):
        for row, chain in enumerate(range(spins.start, spins.stop)):
            rng = np.random.default_rng([step, chain])
            accepted.add(sweep(spins.local[row], TEMPERATURES[chain], rng))
        log.debug("sweep %d", step)
    return accepted.total(), world.comm.allreduce(spins.local.sum())
