"""Traced tables and the world around them: jit, other transforms, shared memory, refusals."""

import pickle
import types

import numpy as np
import pandas as pd
import pytest
from helpers import assert_differentiates, finite_differences
from pandas_cases import DATA, GAPPY, X, function_of

import pyjdiff as pjd

W = np.array([0.9, 0.3, 1.1])


def test_naming_a_series():
    sun = pd.Series([0.2, 0.5])

    def f(x):
        light = np.cos(x[0] - sun)
        light.name = "light"
        return light.sum()

    assert_differentiates(f, np.ones(1))


def test_a_subclass_keeps_its_class_and_its_methods():
    class Track(pd.DataFrame):
        _constructor = property(lambda _: Track)

        def mean(self):
            return 2 * super().mean()

    def f(w):
        track = Track({"y": w**2})
        track["z"] = track.y * w[0]
        assert type(track.iloc[1:]) is Track
        return track.iloc[1:].mean().sum()

    assert_differentiates(f, W)


def test_new_numbers_need_no_new_trace_until_a_decision_changes():
    def f(w):
        table = DATA.assign(y=np.log(X + w[0]) * w[1]).dropna(subset="y").sort_values("y")
        kept = table.y.where(table.y > w[2], 0)
        return kept.groupby(table.site).mean().sum() + table.y.rolling(2).std().sum()

    gradient, traces = pjd.jit(pjd.value_and_grad(f)), []
    for w in np.array([[3, 1, 1.0], [3.1, 2, 2.5], [3, 1, 0], [3, -1, -1.1], [0.2, 1, -1.1]]):
        with np.errstate(invalid="ignore"):
            value, slope = gradient(w)
            np.testing.assert_allclose(value, f(w))
            np.testing.assert_allclose(slope, finite_differences(f, w), 1e-5, 1e-8)
        traces.append(gradient._compiled.traces)
    assert traces == [1, 1, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:jit.* is traced anew")
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_write_into_an_outside_frame_is_made_on_every_call(mode, is_argument):
    frame = DATA.copy()

    def f(w, given):
        (given if is_argument else frame)["y"] = X * w
        return (given if is_argument else frame).y.sum()

    gradient = mode(pjd.grad(f))
    for w in 1.0, 2.0, 3.0, 4.0:
        assert gradient(w, frame if is_argument else None) == pytest.approx(X.sum())
        assert type(frame) is pd.DataFrame
        pd.testing.assert_frame_equal(frame, DATA.assign(y=X * w))


def test_a_stored_frame_holds_the_plain_numbers_of_each_call(mode):
    model = types.SimpleNamespace()

    def f(w):
        model.table = DATA.assign(y=X * w, positive=X * w > 0)
        return model.table.y.sum()

    gradient = mode(pjd.grad(f))
    for w in 1.0, -2.0, 3.0:
        gradient(w)
        assert type(model.table) is pd.DataFrame
        pd.testing.assert_frame_equal(model.table, DATA.assign(y=X * w, positive=X * w > 0))


def test_the_floats_of_an_argument_become_inputs_of_jit():
    def f(w, data):
        table = data["table"]
        spread = len(table.x.unique()) if w > 5 else 0  # it has no rule, and no gradient
        return (table.gappy * w - table.x).groupby(table.site).mean().pow(2).sum() + spread

    gradient = pjd.jit(pjd.value_and_grad(f))
    tables = [DATA.assign(x=X + k) for k in range(5)]
    others = [DATA.assign(site=list("aaaabbbb")), DATA.assign(gappy=X), DATA.rename(index=str)]
    for w, table in [(1.0, x) for x in (*tables, *others)] + [(6.0, DATA)]:
        value, slope = gradient(w, {"table": table})
        assert value == pytest.approx(f(w, {"table": table}))
        assert slope == pytest.approx(f(w + 0.5, {"table": table}) - f(w - 0.5, {"table": table}))
        if table is tables[-1]:
            assert gradient._compiled.traces == 2


def test_an_argument_stays_constant_where_a_traced_one_would_be_refused():
    scaled = pjd.custom_vjp(lambda w, series: w * series.min())
    scaled.defvjp(lambda w, series: (w * series.min(), series.min()), lambda m, g: (m * g, None))
    gradient = pjd.jit(pjd.grad(lambda w, series: scaled(w, series)))
    for k in range(4):
        assert gradient(1.0, X + k) == pytest.approx(X.min() + k)


def test_the_gradient_for_a_table_has_its_labels(mode):
    gradient = mode(pjd.value_and_grad(lambda p, t: p["a"] * p.b**2 + t["t"].u.prod(), (0, 1)))
    for k in 1.0, 2.0, 3.0:
        table = pd.DataFrame({"u": [k, 5], "v": np.ones(2, np.float32)}, ["x", "y"])
        value, (first, second) = gradient(pd.Series({"a": k, "b": 3.0}), {"t": table})
        assert value == 14 * k
        pd.testing.assert_series_equal(first, pd.Series({"a": 9, "b": 6 * k}))
        pd.testing.assert_frame_equal(second["t"], (table * 0).assign(u=[5, k]))
    with pytest.raises(TypeError, match="more than floats"):
        pjd.grad(lambda table: table.x.sum())(DATA)


def smoothed(a):
    table = DATA.assign(y=np.sin(GAPPY * a)).dropna()
    return table.y.rolling(2).std().sum() + table.groupby("site").y.sum().ewm(2).mean().prod()


def test_batches_and_second_derivatives():
    np.testing.assert_allclose(pjd.vmap(smoothed)(W), [smoothed(a) for a in W])
    curvature = (smoothed(0.9001) - 2 * smoothed(0.9) + smoothed(0.8999)) / 1e-8
    assert pjd.grad(pjd.grad(smoothed))(0.9) == pytest.approx(curvature, rel=1e-5)
    np.testing.assert_allclose(pjd.jvp(lambda a: X * a**2, (3.0,), (1.0,))[1], 6 * X)


def test_members_with_other_gaps_are_refused():
    with pytest.raises(pjd.DifferentiationError, match="member of the batch"):
        pjd.vmap(lambda a: (X * a).where(X * a > 0).dropna().mean())(np.array([1.0, -1.0]))


def test_shapes_need_no_numbers():
    found = pjd.eval_shape(
        lambda w: (X * w[0]).rolling(2).mean().groupby(DATA.site).sum().values, W
    )
    assert found.shape == (3,)


def test_one_member_of_a_batch_does_not_pass_for_the_whole():
    log = []
    pjd.vmap(lambda a: log.append(X * a) or a)(W)
    with pytest.raises(pjd.DifferentiationError, match="Return it from that function"):
        log[0].sum()


@pytest.mark.parametrize(
    ("case", "error"),
    [
        ("d['missing']", KeyError),
        ("s.iloc[8]", IndexError),
        ("d['u'] = w; 0", ValueError),
        ("d.loc[3, 'n'] = w[0]; 0", TypeError),
        ("s < s[::-1]", ValueError),
        ("d.groupby('site').mean()", TypeError),
        ("g.astype(int)", pd.errors.IntCastingNaNError),
        ("bool(s)", ValueError),
    ],
)
def test_errors_are_those_of_pandas(case, error):
    f = function_of(case)
    with pytest.raises(error) as expected:
        f(W)
    with pytest.raises(error) as found:
        pjd.grad(f)(W)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("s.mode()", "Series.mode has no"),
        ("s.rolling(3).skew()", "Rolling.skew has no"),
        ("d.groupby('y').x.sum()", "A key of DataFrame.groupby"),
        ("d.merge(d, on='y')", "A key of DataFrame.merge"),
        ("s.reindex(w)", "Series.reindex needs a plain"),
        ("s.astype(str)", "astype to str"),
        ("pd.Series([w, w])", "Series with these arguments"),
        ("d.groupby('site').y.agg(list)", "agg with these arguments"),
        ("X.sort_values(key=lambda v: v * w[0])", "needs a plain value"),
        ("e = DATA.copy(); by = e.groupby('site'); e['y'] = s; by.y.sum()", "needs a plain value"),
        ("by = d.groupby('site'); d['site'] = 'a'; by.y.sum()", "has changed since"),
        ("u = DATA.n.copy(); u.iloc[0] = w[0] * 0; u", "with these arguments"),
        ("u = X.copy(); v = u.values; u.iloc[0] = w[0]; v.sum()", "shares its memory"),
        ("b = w * 2; u = pd.Series(b, copy=False); b[0] = 5.0; u.sum()", "shares its memory"),
        ("u = pd.Series(np.ones(3)); [u.__setitem__(2, w[0]) for _ in u]", "A loop over"),
        ("pjd.vmap(lambda a: d.insert(0, 'u', a) or a)(w)", "made outside it"),
        ("pjd.vmap(lambda a: (X * a).sort_values().iloc[0])(w)", "stands for many"),
    ],
)
def test_what_would_lose_a_gradient_is_refused(case, cause):
    with pytest.raises(pjd.DifferentiationError, match=cause):
        pjd.grad(function_of(case))(W)


def test_code_without_hooks_cannot_read_the_numbers():
    for read in pickle.dumps, lambda s: pd.testing.assert_series_equal(s, s) or s.plot:
        with pytest.raises(pjd.DifferentiationError, match="test_tables_under_transforms"):
            pjd.grad(lambda a, read=read: read(X * a))(1.0)
