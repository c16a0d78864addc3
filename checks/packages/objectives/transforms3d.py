"""Robotics"""

import numpy as np
from transforms3d import affines, euler, quaternions

from objectives import at

POINTS = np.array([[1.0, 0.0, 0.5, 1.0], [0.0, 2.0, 0.3, 1.0], [-1.0, 0.4, 1.0, 1.0]])


@at([0.1, 0.3, -0.2, 0.5, 1.1], [0.6, -0.4, 0.8, -0.3, 0.9])
def register_a_point_cloud(x):
    pose = affines.compose([x[3], 0.0, 0.2], euler.euler2mat(*x[:3]), [x[4]] * 3)
    return np.sum((POINTS @ pose.T - POINTS[::-1]) ** 2)


@at([0.1, 0.3, -0.2], [0.6, -0.4, 0.8])
def error_of_an_attitude(x):
    estimate = quaternions.mat2quat(euler.euler2mat(*x))
    target = quaternions.axangle2quat([1.0, 2.0, 0.5], 0.7)
    return quaternions.quat2axangle(quaternions.qmult(quaternions.qinverse(target), estimate))[1]
