"""Control"""

import control as ct
import numpy as np

from objectives import at


@at([2.0, 1.0], [3.5, 0.6])
def tune_a_pi_controller(x):
    loop = ct.feedback(ct.tf([x[0], x[1]], [1, 0]) * ct.tf([1], [1, 2, 1]), 1)
    response = ct.step_response(loop, np.linspace(0, 8, 30))
    return np.sum((response.outputs - 1) ** 2)


@at([1.0, 0.5], [4.0, 0.2])
def weights_of_a_regulator(x):
    a, b = np.array([[0.0, 1.0], [-1.0, -0.2]]), np.array([[0.0], [1.0]])
    gain, _, _ = ct.lqr(a, b, np.diag([x[0], 1.0]), [[x[1]]])
    return np.sum(gain**2)


@at([4.0, 0.6], [6.0, 1.1])
def fit_a_frequency_response(x):
    spring = ct.ss([[0, 1], [-x[0], -x[1]]], [[0], [1]], [[1, 0]], 0)
    response = ct.frequency_response(spring, [0.5, 1.5, 2.5, 4.0])
    return np.sum((response.magnitude - [0.22, 0.35, 0.4, 0.09]) ** 2)
