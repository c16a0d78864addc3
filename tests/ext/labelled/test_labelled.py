"""Labelled arrays as operands. The oracle is the same code without a trace."""

import copy
import functools
import math
import operator

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import executables, finite_differences
from scipy import special, stats

import pyjdiff as pjd

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(5, 3)), index=[4, 2, 0, 3, 1], columns=list("abc"))
Y = pd.Series(RNG.normal(size=5), X.index)
GAPPY = Y.where(Y.index != 3)
GROUPS = pd.Series([0, 2, 1, 1, 0], X.index)
FIELD = xr.DataArray(RNG.normal(size=(3, 3)), {"t": [10, 20, 30], "x": [1, 2, 3]}, ("t", "x"))
TIMES = xr.DataArray([1.0, 2.0, 4.0], {"t": [10, 20, 30]}, "t")


def with_rule(f):
    custom = pjd.custom_vjp(f)
    custom.defvjp(lambda x: (f(x), None), lambda *_: (None,))
    return custom


def accumulating(w):
    total, plain = Y.copy(), np.zeros(5)
    total -= X @ w
    alias = total
    total *= w[0]
    series = plain
    series += total
    total[0] = w[1]
    total.iloc[:2] = w[2]
    return alias.std() + plain.std() + series.std() + (total * Y).var()


def views(w):
    series, field = X @ w, FIELD * w
    before, alias, row = series.values, series, field[0]
    series += w[0]
    after, numbers = series.to_numpy(), field.values
    series.iloc[0] = w[1]
    row *= w[2]
    field += w[1]
    return before.sum() + alias.std() + after.sum() + numbers.std() + row.sum()


def in_columns(w):
    table = X.assign(fitted=X @ w, scaled=lambda t: t.a * w[0])
    table["residual"] = Y - X @ w
    table["numbers"] = [w[0] * y for y in Y]
    table["signs"] = [w[0] * y > 0 for y in Y]
    return (
        table.fitted.std()
        + table.scaled.sum()
        + table.residual.max()
        + table.numbers.sum() * table.signs.sum()
    )


def updated_by_another_name(w):
    total = alias = TIMES.copy()
    total += w
    return alias.sum()


@pytest.mark.filterwarnings("ignore:Boolean Series key")
@pytest.mark.parametrize(
    "f",
    [
        lambda w: np.mean((X @ w - Y) ** 2) + (Y - X.dot(w)).abs().sum() + abs(w @ X.T).max(),
        lambda w: (Y - X.to_numpy() @ w).std() + np.std(Y * w[0]) + (w[1] / Y).var(ddof=2),
        lambda w: np.sum((GAPPY - X @ w) ** 2) + (GAPPY * w[0]).mean() + (w[1] * GAPPY).median(),
        lambda w: (GAPPY * w[0]).cumsum().sum() + np.cumsum(-(X @ w)).iloc[2],
        lambda w: (X @ w)[0] + 2 * (X @ w).iloc[0] + (X @ w).loc[[3, 1]].prod() + (X @ w)[1:].std(),
        lambda w: (
            (X * w).sum().std() + (X * w).mean(axis=1).min() + (X * w)["b"].std() + (X * w).c[0]
        ),
        lambda w: ((X * w).T @ Y).std() + (X - (X * w).mean()).values[1, 2] * (X @ w).shape[0],
        lambda w: (r := X @ w)[r > 0].sum() + r[Y < 0].mean() + np.where(Y > 0, r, 0).std(),
        lambda w: (
            np.logaddexp(0, X @ w).std()
            + special.expit(X.a * w[0]).std()
            + np.multiply(Y, w[1]).std()
        ),
        lambda w: stats.norm.logpdf(Y, X @ w, np.exp(w[0])).sum() + np.dot(X, w).std(),
        lambda w: (
            np.linalg.norm(X @ w - Y) + np.average(X @ w, weights=Y**2) + (w[GROUPS] * Y).std()
        ),
        lambda w: (X @ w).clip(lower=0).std() + np.clip(X @ w, -1, 0.3).std() + Y @ (X @ w),
        lambda w: np.cumprod(GAPPY * w[0]).std() + np.transpose(X * w).std().sum(),
        lambda w: pjd.scan(lambda c, y: (c * w[0] + y, None), w[1], Y)[0],
        accumulating,
        views,
        in_columns,
        lambda w: w[0] * pd.Series([v > 0 for v in w]).sum() + pd.Series(v > 0 for v in w).sum(),
        lambda w: w[0] * Y.map(lambda y: y > w[1]).sum() + X.apply(lambda c: c[0] * w[2]).sum(),
        lambda w: w[0] * Y[(X @ w)[::-1] > 0].sum() + len(list(X * w)) * len([*(X * w)]),
        lambda w: (r := X @ w).sum() * pjd.stop_gradient(r * 0 + Y).std(),
        lambda w: pjd.cond(w[0] > 0, lambda r: r.std(), lambda r: r[0], X @ w),
        lambda w: pjd.grad(lambda a, r: a * r.std())(w[0], X @ w),
        lambda w: (
            sum(w[i] * X[c] for i, c in enumerate(X * w)).std()
            + sum([w[0], Y, w[1]]).std()
            + math.prod([X @ w, Y]).std()
            + functools.reduce(operator.sub, [Y, w[0], X @ w])[0]
        ),
        lambda w: (
            pow(r := X @ w, 2).std()
            + copy.copy(r)[0] * copy.deepcopy(r)[1] * (4 in r)
            + (round(r, 1) + divmod(r, 2)[1]).std()
            + sum(row.sel(x=2) for row in FIELD * w)
        ),
        lambda w: (
            np.maximum.accumulate(r := X @ w).std()
            + np.take(r, [0, 2], axis=0).std()
            + np.asarray(r).std()
            + np.diff(r).std()
            + pjd.nn.Dropout()({}, r).std()
        ),
        lambda w: (
            ((FIELD - w[0] * TIMES) ** 2).mean().values + (TIMES * w * FIELD.T).sel(x=2).std()
        ),
        lambda w: (
            (FIELD * w).sum("t").isel(x=0) * np.exp(FIELD.T * w[1] + FIELD).max("x")[1].item()
        ),
        lambda w: ((w * TIMES) @ FIELD).std() + float(np.sum(FIELD.where(FIELD > 0) * w) ** 2),
        lambda w: (FIELD * w).to_series().std() + xr.DataArray(Y * w[0]).std().item(),
        lambda w: (xr.DataArray(w**2, {"t": [30, 10, 5]}, "t") * FIELD + TIMES[::-1]).std(),
    ],
)
def test_value_and_gradient_are_those_of_the_plain_code(f, mode):
    gradient = mode(pjd.value_and_grad(f))
    for w in np.array([[0.3, -0.7, 1.1], [-0.9, 0.4, 0.2]]):
        value, slope = gradient(w)
        np.testing.assert_allclose(value, float(f(w)), rtol=1e-12)
        expected = finite_differences(lambda w: float(f(w)), w)
        np.testing.assert_allclose(slope, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda w: (w * TIMES).rolling(t=2).mean().sum(), "DataArray.rolling"),
        (lambda w: (w * TIMES)["t"].sum() * w[0], "selection"),
        (lambda w: next(reversed(w * TIMES)), "reversed"),
        (lambda w: FIELD.where(FIELD > 0, w[0]).sum(), "xarray needs a plain value"),
        (lambda w: pjd.scan(lambda c, _: (c / c.std(), None), X @ w, Y)[0][0], "carry of a loop"),
        (lambda w: pjd.grad(lambda r: r.std())(w * TIMES)[0], "differentiated argument"),
        (lambda w: pjd.vmap(lambda a: pjd.cond(a > 0, abs, abs, Y * a)[0])(w)[0], "result of cond"),
        (lambda w: with_rule(lambda r: r.std())(X @ w), "An argument of"),
        (lambda w: with_rule(lambda w: X @ w)(w).std(), "The result of"),
        (updated_by_another_name, "used by another name"),
    ],
)
def test_what_is_not_followed_is_refused(f, cause):
    with pytest.raises(pjd.DifferentiationError, match=f"(?s){cause}.*test_labelled.py"):
        pjd.grad(f)(np.ones(3))


def test_arguments_of_jit_are_compared_by_their_contents():
    gradient = pjd.jit(pjd.grad(lambda w, frame, data: (frame.a * w).sum() + w * data.f.sum()))
    frame, data = X.assign(text="words"), xr.Dataset({"f": FIELD.copy()})
    for _ in range(2):
        for _ in range(2):
            assert gradient(1.0, frame, data) == pytest.approx(frame.a.sum() + data.f.sum().item())
        frame.loc[0, "a"] += 1
        assert gradient(1.0, frame, data) == pytest.approx(frame.a.sum() + data.f.sum().item())
        data.f[0, 0] = 7
    for _ in range(10):
        gradient(1.0, frame, data)
    assert 4 <= len(executables(gradient)) < 10


def test_a_program_takes_only_the_table_that_it_was_traced_on():
    frame, w = X.copy(), np.ones(3)
    program = pjd.trace(lambda w, frame: (frame @ w).sum(), w, frame)
    assert program(w, frame) == pytest.approx(X.to_numpy().sum())
    frame.iloc[0, 0] += 1e-9
    with pytest.raises(TypeError, match="The program takes"):
        program(w, frame)


def test_what_leaves_the_trace_keeps_its_labels(mode):
    def f(w):
        log.append(residuals := X @ w - Y)
        return residuals.sum(), residuals

    log, expected = [], X @ np.ones(3) - Y
    pd.testing.assert_series_equal(mode(pjd.grad(f, has_aux=True))(np.ones(3))[1], expected)
    assert (log[0].std(), log[0][0]) == pytest.approx((expected.std(), expected[0]))


def test_derivatives_of_labelled_results_are_arrays():
    np.testing.assert_allclose(pjd.jacobian(lambda w: X @ w - Y)(np.ones(3)), X.to_numpy())
    with pytest.raises(TypeError, match=r"np\.asarray"):
        pjd.grad(np.sum)(TIMES)
