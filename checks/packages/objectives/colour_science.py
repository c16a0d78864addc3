"""Colour"""

import colour
import numpy as np

from objectives import at


@at([0.7, 0.3, 0.2], [0.2, 0.5, 0.6])
def match_a_colour(x):
    lab = colour.XYZ_to_Lab(colour.sRGB_to_XYZ(x))
    return colour.delta_E(lab, np.array([55.0, 20.0, 15.0]), method="CIE 2000")


@at([0.2, 0.22, 0.15, 300.0], [0.35, 0.3, 0.1, 80.0])
def appearance_under_a_lamp(x):
    seen = colour.XYZ_to_CIECAM02(100 * x[:3], np.array([95.05, 100.0, 108.88]), x[3], 20.0)
    return seen.J + seen.C


@at([530.0, 40.0], [590.0, 25.0])
def chromaticity_of_a_spectrum(x):
    wavelengths = np.arange(380, 781, 10.0)
    sd = colour.SpectralDistribution(np.exp(-(((wavelengths - x[0]) / x[1]) ** 2)), wavelengths)
    return np.sum((colour.XYZ_to_xy(colour.sd_to_XYZ(sd)) - [0.35, 0.55]) ** 2)
