"""Units"""

import numpy as np
import quantities as pq

from objectives import at


@at([120.0, 90.0], [200.0, 60.0])
def charge_a_membrane(x):
    resistance, capacitance = x[0] * pq.MOhm, x[1] * pq.pF
    tau = (resistance * capacitance).rescale(pq.ms)
    times = np.linspace(1, 40, 8) * pq.ms
    voltage = 0.1 * pq.nA * resistance * (1 - np.exp(-(times / tau).simplified))
    return float(voltage.rescale(pq.mV).mean().magnitude)


@at([1.0, 2.0, 3.5], [0.4, 2.6, 1.5])
def power_lost_in_resistors(x):
    currents = pq.Quantity(x, "mA")
    return (currents**2 * pq.Quantity([1.0, 2.2, 4.7], "kiloohm")).sum().rescale("W").item()
