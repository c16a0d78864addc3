"""Finance"""

import numpy as np
import numpy_financial as npf

from objectives import at


@at([0.05, 250000.0], [0.08, 180000.0])
def cost_of_a_mortgage(x):
    payment = npf.pmt(x[0] / 12, 360, x[1])
    return payment + npf.npv(0.003, npf.ipmt(x[0] / 12, np.arange(1, 13), 360, x[1]))


@at([-100.0, 39.0, 59.0, 55.0], [-120.0, 20.0, 70.0, 80.0])
def internal_rate_of_return(x):
    return npf.irr(x)
