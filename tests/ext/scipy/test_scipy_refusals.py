"""What has no rule in SciPy is refused on the user's line, and never loses a gradient."""

import numpy as np
import pytest
import scipy
from scipy_expressions import split

import pyjdiff as pjd

A, T = scipy.sparse.csr_array(np.eye(3) + np.eye(3, k=1)), np.arange(3.0)

REFUSED = """
optimize.fmin(lambda y: (y - x[0]) ** 2, 0); optimize.fmin_powell(func=lambda y: y * x[0], x0=0)
optimize.fmin(lambda y: y * y + (1 if y < x[0] else 2), 0)
integrate.tanhsinh(lambda t: t * x[0], 0, 1).integral; linalg.signm(np.diag(x))
interpolate.CloughTocher2DInterpolator(np.eye(3, 2), x)(0.3, 0.3)
stats.multivariate_normal(x).cdf(T); stats.multivariate_normal(T).cdf(x)
ndimage.zoom(T, x[0])
ndimage.gaussian_filter(x, 1, output=np.ones(3))
ndimage.generic_filter(x, np.mean, 2)
special.polygamma(4 * x, 2.0)
spatial.distance.pdist(x[:, None], "canberra")
spatial.distance.pdist(T[:, None], lambda u, v: x[0]); spatial.distance.minkowski(T, -T, x[0])
(r := spatial.transform.Rotation.from_rotvec([x])).reduce(r).as_quat(); linalg.schur(np.diag(x))[0]
linalg.qr(np.outer(x, T + x).T, True)[1]; linalg.qr(np.diag(x), pivoting=True)[1]
abs(signal.lfilter([1], [1], 1j * x)); linalg.qr(np.outer(x, T + x).T, overwrite_a=True)[1]
linalg.pinv(np.outer(x, x)); sparse.linalg.lsqr(A.T @ A, x)[0]
sparse.linalg.splu(sparse.diags(x).tocsc()).U.toarray()
"""


@pytest.mark.parametrize("expression", split(REFUSED))
def test_refused(expression):
    names = "optimize integrate interpolate stats ndimage signal special spatial linalg sparse"
    modules = {name: getattr(scipy, name) for name in names.split()}
    f = eval(compile(f"lambda x: np.sum({expression})", "model.py", "eval"), globals() | modules)
    with pytest.raises(pjd.DifferentiationError, match=r"at model\.py:1"):
        pjd.grad(f)(np.array([0.5, 1.5, 1.25]))
