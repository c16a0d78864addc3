"""Thermodynamics"""

from iapws import IAPWS97

from objectives import at


@at([8.0, 750.0, 0.01], [12.0, 820.0, 0.02])
def efficiency_of_a_rankine_cycle(x):
    steam, water = IAPWS97(P=x[0], T=x[1]), IAPWS97(P=x[2], x=0)
    exhaust = IAPWS97(P=x[2], s=steam.s)
    return (steam.h - exhaust.h) / (steam.h - water.h)


@at([1.0, 330.0], [5.0, 420.0])
def prandtl_number_of_water(x):
    return IAPWS97(P=x[0], T=x[1]).Prandt
