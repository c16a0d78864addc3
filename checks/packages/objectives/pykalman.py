"""Statistics"""

import numpy as np
from pykalman import KalmanFilter

from objectives import at

SEEN = np.array([[1.1], [1.9], [3.3], [3.8], [5.2], [6.1]])


def _filter(x):
    return KalmanFilter(
        transition_matrices=[[1, 1], [0, 1]],
        observation_matrices=[[1, 0]],
        transition_covariance=x[0] * np.eye(2),
        observation_covariance=x[1] * np.eye(1),
    )


@at([0.1, 0.5], [0.3, 0.2])
def likelihood_of_a_track(x):
    return _filter(x).loglikelihood(SEEN)


@at([0.1, 0.5], [0.3, 0.2])
def error_of_a_smoother(x):
    means, _ = _filter(x).smooth(SEEN)
    return np.sum((means[:, 0] - np.arange(1, 7)) ** 2)
