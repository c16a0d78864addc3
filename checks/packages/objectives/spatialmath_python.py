"""Robotics"""

import numpy as np
from spatialmath import SE3, UnitQuaternion

from objectives import at


@at([0.3, 0.5, -0.4], [0.9, -0.2, 0.7])
def inverse_kinematics_of_an_arm(x):
    hand = SE3.Rz(x[0]) * SE3.Tz(0.4) * SE3.Ry(x[1]) * SE3.Tx(0.5) * SE3.Ry(x[2]) * SE3.Tx(0.3)
    return np.sum((hand.t - [0.5, 0.3, 0.4]) ** 2)


@at([0.1, 0.3, -0.2], [0.6, -0.4, 0.8])
def align_a_sensor(x):
    gravity = UnitQuaternion.RPY(x) * np.array([0.3, 0.1, 9.8])
    return np.sum((np.ravel(gravity) - [1.0, -2.0, 9.5]) ** 2)
