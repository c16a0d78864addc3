"""Circuits"""

import numpy as np
from impedance.models.circuits import CustomCircuit, Randles

from objectives import at

FREQUENCIES = np.logspace(-1, 3, 8)
SEEN = 0.02 + 0.03 / (1 + 2j * np.pi * FREQUENCIES * 0.03 * 0.8)


@at([0.015, 0.04, 1.0, 0.9], [0.025, 0.02, 0.5, 0.8])
def fit_an_equivalent_circuit(x):
    circuit = CustomCircuit("R0-p(R1,CPE1)", initial_guess=list(x))
    return np.sum(np.abs(circuit.predict(FREQUENCIES, use_initial=True) - SEEN) ** 2)


@at([0.015, 0.02, 0.01, 10.0, 1.0], [0.025, 0.03, 0.02, 30.0, 0.5])
def fit_a_randles_cell(x):
    circuit = Randles(initial_guess=list(x))
    return np.sum(np.abs(circuit.predict(FREQUENCIES, use_initial=True) - SEEN) ** 2)
