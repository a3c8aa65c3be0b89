"""examples/lammps_nvt.py in plain mpi4py."""

from lammps import lammps
from mpi4py import MPI

CRYSTAL = """
units lj
lattice fcc 0.8442
region box block 0 6 0 6 0 6
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 1.44 87287 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
"""
DYNAMICS = """
neigh_modify delay 0 every 1 check yes
fix thermostat all nvt temp 1.0 1.0 0.5
"""


def melt(comm: MPI.Intracomm, samples: int) -> list[float]:
    """Return the temperature after every 20 time steps."""
    lmp = lammps(cmdargs=["-screen", "none", "-log", "none"], comm=comm)
    lmp.commands_string(CRYSTAL)
    lmp.commands_string(DYNAMICS)
    temperatures = []
    for _ in range(samples):
        lmp.command("run 20")
        temperatures.append(lmp.get_thermo("temp"))
    return temperatures


if __name__ == "__main__":
    result = melt(MPI.COMM_WORLD, 20)
    if MPI.COMM_WORLD.rank == 0:
        print(f"The temperature ends at {result[-1]:.4f}")
