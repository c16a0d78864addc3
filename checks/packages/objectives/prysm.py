"""Optics"""

import numpy as np
from prysm import PSF, FringeZernike, thinfilm

from objectives import at


@at([0.05, 0.03], [0.1, -0.06])
def sharpness_of_an_aberrated_image(x):
    pupil = FringeZernike(Z4=x[0], Z9=x[1], dia=10, samples=32, z_unit="waves")
    image = PSF.from_pupil(pupil, efl=50).data
    return np.sum(image**2) / np.sum(image) ** 2


@at([1.38, 0.1], [1.5, 0.07])
def reflectance_of_a_stack(x):
    stack = [(x[0], x[1]), (2.1, 0.06), (1.52, 1.0)]
    r, _ = thinfilm.multilayer_stack_rt("s", 0.55, stack, aoi=10)
    return abs(r) ** 2
