"""The Python code of large libraries gets hooks for the calls that involve a gradient."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import assert_differentiates, assert_same, executables
from scipy import integrate, signal
from sklearn import linear_model, metrics, naive_bayes, pipeline, preprocessing
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.tsa import stattools

import pyjdiff as pjd
from pyjdiff._capture import functions

rng = np.random.default_rng(0)
A = rng.normal(size=(12, 3))
Y = A @ [1.0, 2.0, -1.0] + 0.3 * rng.normal(size=12)
LABELS, COUNTS = (Y + 2 * rng.normal(size=12) > 0) * 1, rng.poisson(2, 12)
W = np.array([0.3, 0.2, -0.4])

PROCESS = GaussianProcessRegressor(kernels.RBF() + kernels.WhiteKernel(), optimizer=None).fit(A, Y)
STEPS = preprocessing.StandardScaler(), preprocessing.PolynomialFeatures(), linear_model.Ridge()
PIPELINE = pipeline.make_pipeline(*STEPS).fit(A, Y)

OBJECTIVES = {
    "metric": lambda w: metrics.r2_score(Y, A @ w),
    "kernel": lambda w: kernels.Matern(np.exp(w))(A).sum(),
    "prediction": lambda w: sum(PROCESS.predict(w[None], return_std=True))[0],
    "marginal likelihood": lambda w: PROCESS.log_marginal_likelihood(w[:2]),
    "pipeline": lambda w: PIPELINE.predict(w[None])[0],
    "fit": lambda w: linear_model.Ridge(alpha=w[0]).fit(A * w, Y).score(A, Y),
    "arrays filled in an estimator": lambda w: (
        naive_bayes.GaussianNB().fit(np.tanh(A * w), LABELS).predict_log_proba(A[:1] / 9)[0, 0]
    ),
    "logit": sm.Logit(LABELS, A).loglike,
    "glm": sm.GLM(COUNTS, A, family=sm.families.Poisson()).loglike,
    "autocorrelation": lambda w: stattools.acf(A @ w, nlags=3).sum(),
    "closure": lambda w: integrate.fixed_quad(lambda t: np.exp(w[0] * t) * w[1], 0, 1)[0],
    "state space": lambda w: np.sum(signal.tf2ss([1.0], w)[0] ** 2),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_it_has_a_gradient_and_is_compiled(name):
    assert len(executables(assert_differentiates(OBJECTIVES[name], W))) == 1


@pytest.mark.filterwarnings("ignore:jit")
def test_standard_errors_of_a_fit():
    assert_differentiates(lambda w: sm.WLS(Y, A, weights=np.exp(A @ w)).fit().bse.sum(), W)


def test_jit_follows_an_estimator_that_is_fitted_again():
    model = linear_model.Ridge()
    slope = pjd.jit(pjd.grad(lambda w: model.predict(w[None])[0]))
    for target in Y, Y**2:
        model.fit(A, target)
        assert_same(slope(W), model.coef_)
    model.coef_[0] = 5.0
    assert slope(W)[0] == 5.0


def test_a_call_on_constants_gets_no_hooks():
    assert_same(pjd.grad(lambda t: t * metrics.max_error([1, 2], [1, 5]))(1.0), 3.0)
    assert id(metrics.max_error.__wrapped__.__code__) not in functions._rewritten


def test_a_formula_sees_the_variables_of_its_caller():
    def f(t):
        column = A[:, 0]  # noqa: F841
        return t * smf.ols("y ~ 0 + column", {"y": Y}).fit().params.iloc[0]

    assert_same(pjd.grad(f)(1.0), float(A[:, 0] @ Y / (A[:, 0] @ A[:, 0])), rtol=1e-10)


def test_a_package_is_not_known_by_a_fixed_list():
    space = {"np": np, "__name__": "statsmodels.made_up"}
    text = "def share(v):\n    return 1 / (1 + np.exp(-np.asarray(v)))"
    exec(compile(text, "/nowhere/site-packages/statsmodels/made_up.py", "exec"), space)
    assert_differentiates(lambda x: np.sum(space["share"](x)), W)
