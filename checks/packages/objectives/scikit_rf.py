"""Circuits"""

import numpy as np
import skrf as rf
from skrf.media import DefinedGammaZ0, MLine

from objectives import at

BAND = rf.Frequency(0.9, 1.1, 5, unit="GHz")


@at([10.0, 1.5], [14.0, 2.2])
def design_a_matching_network(x):
    line = DefinedGammaZ0(frequency=BAND, z0=50)
    network = line.inductor(x[0] * 1e-9) ** line.shunt_capacitor(x[1] * 1e-12) ** line.load(0.6)
    return np.mean(np.abs(network.s[:, 0, 0]) ** 2)


@at([2.0, 4.3], [3.6, 3.8])
def width_of_a_microstrip(x):
    strip = MLine(BAND, w=x[0] * 1e-3, h=1.55e-3, t=35e-6, ep_r=x[1], tand=0.02, z0_port=50)
    return np.mean(strip.line(40, "mm").s_db[:, 0, 0])
