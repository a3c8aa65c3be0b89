"""The atmosphere that ocean.py is coupled to. Its size is fixed."""

import dpm
import numpy as np

POINTS, DAYS = 64, 30

own = dpm.handshake(["atmosphere"])["atmosphere"]
groups = dpm.handshake(["coupling"] if own.rank == 0 else [])
if coupling := groups.get("coupling"):
    air, surface = 20 * np.sin(np.linspace(0, np.pi, POINTS)), np.empty(POINTS)
    for _ in range(DAYS):
        coupling.Recv(surface, 1 - coupling.rank)
        coupling.Send(0.1 * (air - surface), 1 - coupling.rank)
