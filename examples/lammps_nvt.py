"""A Lennard-Jones liquid under a Nose-Hoover thermostat, with LAMMPS's Python module.

The thermostat's state is only in LAMMPS's restart file, so dpm keeps that file.
"""

import dpm
from lammps import lammps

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
# After read_restart, a fix with the same name and style takes up its saved state.
DYNAMICS = """
neigh_modify delay 0 every 1 check yes
fix thermostat all nvt temp 1.0 1.0 0.5
"""


def melt(world: dpm.World, samples: int) -> list[float]:
    """Return the temperature after every 20 time steps."""
    lmp = world.own(lammps(cmdargs=["-screen", "none", "-log", "none"], comm=world.comm))
    lmp.commands_string(CRYSTAL)
    world.keep_files(
        "atoms",
        save=lambda folder: lmp.command(f"write_restart '{folder}/restart'"),
        load=lambda folder: lmp.commands_list(["clear", f"read_restart '{folder}/restart'"]),
    )
    lmp.commands_string(DYNAMICS)
    s = world.state(temperatures=[])
    for _ in world.steps(samples):
        lmp.command("run 20")
        s.temperatures.append(lmp.get_thermo("temp"))
    return s.temperatures


if __name__ == "__main__":
    result = dpm.run(melt, 20, schedule={5: 4, 12: 3})
    if result is not None:
        print(f"The temperature ends at {result[-1]:.4f}")
