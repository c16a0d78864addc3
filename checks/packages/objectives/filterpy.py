"""Control"""

import numpy as np
from filterpy.common import Q_discrete_white_noise
from filterpy.kalman import KalmanFilter, MerweScaledSigmaPoints, UnscentedKalmanFilter

from objectives import at

SEEN = [1.1, 1.9, 3.3, 3.8, 5.2, 6.1]


@at([0.1, 0.5], [0.3, 0.2])
def likelihood_of_noise_levels(x):
    kf = KalmanFilter(dim_x=2, dim_z=1)
    kf.x = np.array([0.0, 1.0])
    kf.F = np.array([[1.0, 1.0], [0.0, 1.0]])
    kf.H = np.array([[1.0, 0.0]])
    kf.P *= 10.0
    kf.R *= x[1]
    kf.Q = Q_discrete_white_noise(dim=2, dt=1.0, var=x[0])
    total = 0.0
    for z in SEEN:
        kf.predict()
        kf.update(z)
        total += kf.log_likelihood
    return total


@at([0.1, 0.5], [0.3, 0.2])
def tune_an_unscented_filter(x):
    ukf = UnscentedKalmanFilter(
        dim_x=2,
        dim_z=1,
        dt=1.0,
        fx=lambda s, dt: np.array([s[0] + dt * s[1], s[1]]),
        hx=lambda s: np.array([np.sqrt(s[0] ** 2 + 1.0)]),
        points=MerweScaledSigmaPoints(2, alpha=0.5, beta=2.0, kappa=1.0),
    )
    ukf.x = np.array([0.5, 1.0])
    ukf.Q, ukf.R = x[0] * np.eye(2), np.array([[x[1]]])
    error = 0.0
    for step, z in enumerate(SEEN):
        ukf.predict()
        ukf.update(z)
        error += (ukf.x[0] - step - 1) ** 2
    return error
