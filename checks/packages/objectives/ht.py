"""Fluids and heat"""

import ht

from objectives import at


@at([3000.0, 1.45], [5000.0, 2.2])
def duty_of_a_heat_exchanger(x):
    return ht.effectiveness_NTU_method(
        mh=5.2, mc=x[1], Cph=1860.0, Cpc=1900.0, subtype="crossflow", Tci=15, Thi=130, UA=x[0]
    )["Q"]


@at([0.05, 2e4], [0.02, 6e4])
def insulate_a_pipe(x):
    inside = ht.Nu_conv_internal(Re=x[1], Pr=4.0, eD=1e-4) * 0.6 / 0.078
    return ht.cylindrical_heat_transfer(
        Ti=453.15, To=301.15, hi=inside, ho=22.7, Di=0.078, ts=[0.0055, x[0]], ks=[56.0, 0.06]
    )["Q"]
