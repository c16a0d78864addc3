"""Atoms and materials"""

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.thermochemistry import HarmonicThermo

from objectives import at


@at([1.1, 0.5, 1.0], [1.25, 0.7, 0.9])
def energy_of_a_cluster(x):
    atoms = Atoms("Ar3", positions=[(0, 0, 0), (x[0], 0, 0), (x[1], x[2], 0.1)])
    atoms.calc = LennardJones(sigma=1.0, epsilon=1.0, rc=3.0)
    return atoms.get_potential_energy()


@at([3.55], [3.7])
def lattice_constant_of_copper(x):
    copper = bulk("Cu", "fcc", a=x[0])
    copper.calc = EMT()
    return copper.get_potential_energy()


@at([0.02, 0.05, 0.2, 300.0], [0.03, 0.04, 0.25, 450.0])
def free_energy_of_an_adsorbate(x):
    thermo = HarmonicThermo(vib_energies=np.array(x[:3]), potentialenergy=-1.0)
    return thermo.get_helmholtz_energy(temperature=x[3], verbose=False)
