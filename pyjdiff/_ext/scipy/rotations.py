"""`scipy.spatial.transform`: traced values go through SciPy's array backend, not its compiled one.

The conversions written here are those in which SciPy's code is not smooth at the identity.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import transform

from pyjdiff._base.libraries import HOOKED_FOR_ANY_TRACER
from pyjdiff._ext.scipy.arrays import as_double, with_value
from pyjdiff._ext.scipy.kernels import handles, implements_verified, in_python, private
from pyjdiff._ext.scipy.matrix_functions import unitary_factor
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.elementwise import power_series, stopped
from pyjdiff._numpy.handlers import Array, Function
from pyjdiff._numpy.shapes import static

#: Below this square of an angle or a tangent, series take the place of the closed forms.
_SMALL = 0.01
_COSINE = [(-0.25) ** n / np.prod(np.arange(1.0, 2 * n + 1)) for n in range(8)]
_SINE_OVER_ANGLE = [c / (4 * n + 2) for n, c in enumerate(_COSINE)]
_ARCTAN_OVER_TANGENT = [(-1) ** n / (2 * n + 1) for n in range(12)]
#: SciPy takes a middle angle this close to its limit for gimbal lock.
_LOCK = 1e-7


def _forward(module: str) -> None:
    compiled, python = (private(f"spatial.transform.{module}_{kind}") for kind in ("cy", "xp"))
    for name, f in vars(python).items() if compiled and python else ():
        if getattr(f, "__module__", None) != python.__name__ or not hasattr(compiled, name):
            continue
        rule = functools.partial(in_python, f)
        if name in ("setitem", "align_vectors"):  # one writes, and one has a result to spare
            handles(getattr(compiled, name), rule)
        elif name != "reduce":  # the two backends disagree
            implements_verified(getattr(compiled, name))(rule)


_forward("_rotation")
_forward("_rigid_transform")
if private("spatial.transform._rotation_xp"):
    HOOKED_FOR_ANY_TRACER.update(
        (transform.RigidTransform, transform.Rotation, transform.RotationSpline, transform.Slerp)
    )


def _in_both_backends(name: str) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        for kind in ("cy", "xp"):
            implements_verified(private(f"spatial.transform._rotation_{kind}:{name}"))(rule)
        return rule

    return register


def _squared_norm(vectors: Array) -> Array:
    return np.sum(vectors * vectors, -1, keepdims=True)


@_in_both_backends("from_rotvec")
def _from_rotvec(rotvec: Any, degrees: Any = False) -> Array:
    rotvec = np.radians(as_double(rotvec)) if static(degrees) else as_double(rotvec)
    square = _squared_norm(rotvec)
    is_small = stopped(square) < _SMALL
    angle, small = np.sqrt(np.where(is_small, 1, square)), np.where(is_small, square, 0)
    scale = np.where(is_small, power_series(_SINE_OVER_ANGLE, small), np.sin(angle / 2) / angle)
    cosine = np.where(is_small, power_series(_COSINE, small), np.cos(angle / 2))
    return np.concatenate([scale * rotvec, cosine], -1)


@_in_both_backends("as_rotvec")
def _as_rotvec(quat: Any, degrees: Any = False) -> Array:
    leading = quat[..., 2:3]  # the first of w, x, y and z that is not zero is made positive
    for i in (1, 0, 3):
        leading = np.where(quat[..., i : i + 1] == 0, leading, quat[..., i : i + 1])
    quat = np.where(stopped(leading) < 0, -quat, quat)
    vector, w = quat[..., :3], quat[..., 3:]
    square = _squared_norm(vector)
    is_small = stopped(square) < _SMALL * stopped(w * w)
    sine, cosine = np.sqrt(np.where(is_small, 1, square)), np.where(is_small, w, 1)
    series = power_series(_ARCTAN_OVER_TANGENT, np.where(is_small, square, 0) / cosine**2) / cosine
    rotvec = 2 * np.where(is_small, series, np.arctan2(sine, w) / sine) * vector
    return np.degrees(rotvec) if static(degrees) else rotvec


@_in_both_backends("from_matrix")
def _from_matrix(matrix: Any, assume_valid: Any = False) -> Array:
    m = as_double(matrix)
    if not static(assume_valid):
        require(np.linalg.det(stopped(m)) > 0, "a matrix whose determinant is not positive")
        # SciPy skips the projection for a matrix that is nearly orthogonal, but not beside it.
        is_kept = np.isclose(stopped(m @ m.mT), np.eye(3), atol=1e-12).all((-2, -1), keepdims=True)
        nearest = unitary_factor(m)
        m = np.where(is_kept, with_value(nearest, m), nearest)
    # Each row of this symmetric matrix is a multiple of the quaternion.
    trace = np.trace(m, 0, -2, -1)[..., None]
    axis = np.stack([m[..., j, i] - m[..., i, j] for i, j in ((1, 2), (2, 0), (0, 1))], -1)
    upper = np.concatenate([m + m.mT + (1 - trace[..., None]) * np.eye(3), axis[..., None]], -1)
    rows = np.concatenate([upper, np.concatenate([axis, 1 + trace], -1)[..., None, :]], -2)
    largest = np.argmax(stopped(np.concatenate([np.diagonal(m, 0, -2, -1), trace], -1)), -1)
    quat = np.sum(np.where(largest[..., None, None] == np.arange(4)[:, None], rows, 0), -2)
    return quat / np.sqrt(_squared_norm(quat))


@_in_both_backends("as_euler")
def _as_euler(
    quat: Any, seq: str, degrees: Any = False, *, suppress_warnings: Any = False
) -> Array:
    is_extrinsic = seq.islower()
    i, j, last = ("xyz".index(axis) for axis in (seq if is_extrinsic else seq.lower()[::-1]))
    sign = 1 if (j - i) % 3 == 1 else -1
    a, b, c, d = quat[..., 3], quat[..., i], quat[..., j], sign * quat[..., 3 - i - j]
    if last != i:  # a quarter turn about the middle axis makes the outer two the same
        a, b, c, d = a - c, b + d, c + a, d - b
    middle = 2 * np.arctan2(np.hypot(c, d), np.hypot(a, b))
    require(abs(stopped(middle) - np.pi / 2) < np.pi / 2 - _LOCK, "gimbal lock")
    mean, spread = np.arctan2(b, a), np.arctan2(d, c)
    angles = [mean - spread, middle, mean + spread]
    if last != i:
        angles[1:] = middle - np.pi / 2, sign * angles[2]
    result = np.stack(angles if is_extrinsic else angles[::-1], -1)
    turns = np.where(result > np.pi, -1, np.where(result < -np.pi, 1, 0))
    result = result + 2 * np.pi * turns
    return np.degrees(result) if static(degrees) else result
