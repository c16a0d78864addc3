"""Atoms and materials"""

import periodictable as pt

from objectives import at


@at([30.0, 1.05], [60.0, 1.1])
def match_a_neutron_contrast(x):
    solvent = pt.mix_by_volume("D2O@1.11", x[0], "H2O@1", 100 - x[0])
    protein = pt.neutron_sld("C4H6NO", density=x[1], wavelength=4.75)[0]
    return (pt.neutron_sld(solvent, wavelength=4.75)[0] - protein) ** 2


@at([2.2, 8.1], [2.6, 12.3])
def x_ray_density_of_a_film(x):
    real, absorbed = pt.xray_sld("SiO2", density=x[0], energy=x[1])
    return real + 10 * absorbed
