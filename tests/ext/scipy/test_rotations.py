"""`Rotation` on traced values, against differences of SciPy's compiled code."""

import numpy as np
import pytest
from gradient_checks import check_gradient, check_transforms
from scipy.spatial.transform import RigidTransform, Rotation, Slerp
from solver_checks import close

import pyjdiff as pjd

P = [0.6, 1.3, -0.9]
VECTORS = np.sin(np.arange(12.0) ** 2).reshape(4, 3)
FIXED = Rotation.from_rotvec([0.3, -2.0, 0.5])


def several(p):
    return Rotation.from_euler("zyx", 40 * VECTORS * p, degrees=True)


CASES = {
    "apply": lambda p: Rotation.from_rotvec(p).apply(VECTORS) + FIXED.apply(p, inverse=True),
    "composition": lambda p: (FIXED * several(p).inv() * Rotation.from_mrp(p)).as_rotvec(),
    "quaternions": lambda p: Rotation.from_quat([*p, -1], scalar_first=True).as_quat(True),
    "matrices": lambda p: Rotation.from_matrix(
        several(p).as_matrix() + VECTORS[:3] * p / 9
    ).as_mrp(),
    "angles": lambda p: np.stack([several(p).as_euler(s) for s in ("YXZ", "zxz")]),
    "sizes": lambda p: (several(p)[1:] ** p[0]).magnitude(),
    "more axes": lambda p: Rotation.from_rotvec(VECTORS.reshape(2, 2, 3) * p).as_matrix(),
    "rigid": lambda p: RigidTransform.from_exp_coords(np.append(p, p**2)).inv().apply(p),
    "slerp": lambda p: Slerp([0, 1, 2, 3], several(p))(p[:2]).as_matrix(),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    check_gradient(CASES[name], P)


@pytest.mark.parametrize("name", ["composition"])
def test_batches_and_hessians(name):
    check_transforms(CASES[name], P)


def test_slopes_and_curvatures_at_the_identity():
    zero, turned = np.zeros(3), lambda v: Rotation.from_rotvec(v).apply([1.0, 0, 0])[0]
    close(pjd.jit(pjd.hessian(turned))(zero), np.diag([0.0, -1, -1]), 1e-13)
    close(
        pjd.jit(pjd.jacobian(lambda v: Rotation.from_rotvec(v).as_euler("xyz")))(zero),
        np.eye(3),
        1e-13,
    )
    close(
        pjd.jit(pjd.jacobian(lambda v: Rotation.from_euler("XYZ", v).as_rotvec()))(zero),
        np.eye(3),
        1e-13,
    )
    close(
        pjd.jit(pjd.hessian(lambda v: Rotation.from_rotvec(v).magnitude() ** 2))(zero),
        2 * np.eye(3),
        1e-6,
    )


def test_a_matrix_is_projected_even_where_scipy_need_not(mode):
    about_z = mode(pjd.grad(lambda m: Rotation.from_matrix(m).as_rotvec()[2]))
    axes = FIXED.as_matrix()
    stretch = axes @ np.array([[1.0, 2, 0], [2, 0, 1], [0, 1, 3]])
    assert abs(np.sum(about_z(axes) * stretch)) < 1e-13
    close(about_z(np.eye(3)), [[0, -0.5, 0], [0.5, 0, 0], [0, 0, 0]], 1e-13)


@pytest.mark.filterwarnings("ignore:Gimbal lock")
def test_gimbal_lock_is_refused():
    with pytest.raises(pjd.DifferentiationError, match=r"(?s)gimbal lock.*test_rotations.py"):
        pjd.grad(lambda v: Rotation.from_rotvec(v).as_euler("zxz")[0])(np.zeros(3))


@pytest.mark.parametrize(
    "f",
    [
        lambda v: Rotation.from_rotvec(v).as_quat(),
        lambda v: Rotation.concatenate([Rotation(np.append(v, 1)), FIXED]).as_matrix(),
        lambda v: RigidTransform.from_exp_coords(np.tile(v, 2)).as_matrix(),
    ],
)
def test_static_methods_are_compiled_without_a_gradient(f):
    jitted = pjd.jit(f)
    for v in np.array([[0.1, 0.2, 0.3], [0.3, -0.1, 0.4]]):
        close(jitted(v), f(v), 1e-13)
