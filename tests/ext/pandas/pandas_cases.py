"""Expressions of ordinary pandas, in three numbers `w`, and the data that they use."""

# ruff: noqa: E501

import copy
import dataclasses
import operator

import numpy as np
import pandas as pd
from scipy import special

import pyjdiff as pjd

RNG = np.random.default_rng(0)
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta([0, 1, 2, 4, 5, 6, 13, 14], "D")
DATA = pd.DataFrame(
    {
        "site": list("abacbaab"),
        "n": [3, 1, 4, 1, 5, 9, 2, 6],
        "kind": pd.Categorical(list("xyxxyyxy"), categories=list("xyz")),
        "day": DAYS,
        "x": RNG.normal(size=8),
        "gappy": [0.5, np.nan, 1.5, -1.0, np.nan, np.nan, 2.0, 0.25],
    },
    index=[7, 2, 0, 3, 1, 6, 5, 4],
)
X, GAPPY, A = DATA.x.rename(None), DATA.gappy, RNG.normal(size=(8, 3))
SITES = pd.DataFrame({"site": list("abd"), "height": [1.0, 2.0, 3.0]})


@dataclasses.dataclass
class Record:
    name: str
    value: float


def variables(w):
    """`s` and `g` are Series without gaps and with; `d` is a mixed frame, and `m` one of floats."""
    s, g = np.sin(X * w[0] + w[1]), GAPPY * w[2] + w[0] ** 2
    d, m = DATA.assign(y=s, z=g), pd.DataFrame(np.cos(A * w), DATA.index, list("abc"))
    return s, g, d, m, s.set_axis(DAYS)


def function_of(case):
    """Its last part is the result."""
    *steps, last = case.split("; ")
    lines = ["s, g, d, m, t = variables(w)", *steps, f"return {last}"]
    space = globals() | {"copy": copy, "operator": operator, "pjd": pjd, "special": special}
    exec("def f(w):\n" + "".join(f"    {line}\n" for line in lines), space)
    return space["f"]


BUILDING = """
pd.Series(w, index=list("abc"), name="w"), pd.Series(w[0], range(2)), pd.Series([w[0], 1, None])
pd.Series({"a": w[0], "b": 2.0}), pd.Series(v * 2 for v in w), pd.Series(s, [0, 1, 99])
pd.DataFrame({"k": list("abc"), "w": w, "c": w[0], "i": [1, 2, 3]}), pd.DataFrame({"s": s, "h": g[::-2]})
pd.DataFrame([{"k": "a", "v": w[0]}, {"k": "b", "u": w[1]}]), pd.DataFrame([("a", w[0]), ("b", w[2])])
pd.DataFrame([Record("a", w[0]), Record("b", 2.0)]), pd.DataFrame.from_dict({"r": w}, orient="index")
pd.DataFrame.from_records([(1, w[0]), (2, w[1])], columns=["i", "v"]), pd.DataFrame([w, w**2]), type(s)(w)
pd.Series(w, dtype="float32"), pd.Series(w * 1j).abs(), pd.Series(w > 0), pd.DataFrame(m.values, columns=m.columns)
pd.concat([s, X, g]), pd.concat([d, DATA], ignore_index=True), pd.concat({"s": s, "g": g[2:]}, axis=1)
b = np.zeros(8); b[2:5] = w; e = DATA.copy(); e["b"] = b; e, pd.Series(b)
isinstance(s, pd.Series), type(s) is pd.Series, type(d) is pd.DataFrame, d.shape, len(d), list(d), "y" in d
"""

WRITING = """
e = DATA.copy(); alias = e; e["y"] = A @ w; e.insert(1, "u", s[::-1]); e["c"] = w[0]; alias
DATA.assign(y=s, u=lambda e: e.y * e.n, v=1), DATA.assign(u=lambda e: e.x * w[0])
s.name = "light"; s.index = list("abcdefgh"); m.columns = [1, 2, 3]; m.index.name = "i"; s, m, s["c"], m[2]
d.x = s; d["y"] += 1; d["z"] = 0.0; del d["n"]; d[["p", "q"]] = m[["a", "b"]]; d.pop("p"), d
d.loc[3, "x"] = w[0]; d.iloc[0, 4] = w[1]; d.at[2, "y"] = 5.0; d.loc[d.n > 4, "z"] = s; d.iat[1, 6] = w[2]; d
e = DATA.copy(); e.loc[e.site == "a", "new"] = w[0]; e.loc[:, "x"] = A @ w; e.loc[99, "x"] = w[1]; e
u = alias = X.copy(); u[0] = w[0]; u.iloc[1:3] = w[1:]; u[u > 0.5] = w[2]; u[50] = w[0]; alias
u = alias = X.copy(); u += s; u *= g[1:]; m -= m.mean(); m[m > 0] = 0; alias, m
c = s.copy(); v = d["y"]; s.iloc[0] = 0.0; d.loc[7, "y"] = 1.0; c, s, v, d, copy.deepcopy(d)
g.fillna(w[0], inplace=True); d.ffill(inplace=True); d, g
e = DATA.copy(); [operator.setitem(e.loc, (i, "x"), r.x * w[0]) for i, r in e.iterrows()]; e, d.assign(u=pd.col("y") * 2)
u = X.copy(); u.update(g); e = X.astype("float32"); e.iloc[0] = w[0].astype("float32"); u, e
"""

SELECTING = """
s[0], s.iloc[0], s.loc[[3, 1]], s.at[2], s.iat[2], s[1:], s.get(99, w[0]), d.loc[3, "y"], d.y.iloc[:1].item()
d.loc[[3, 1], ["site", "y"]], d.iloc[2], d.iloc[2].y, d.loc[3, ["x", "y"]].sum(), d.iloc[::2, 4:], d[["n"]]
s[s > 0], d[(d.y > 0) & (d.n > 1)], X[s < 0], DATA.loc[~(s > 0), "x"], s.loc[lambda r: r > 0], t["2020-01-05":]
g.dropna(), d.dropna(subset=["z"]), d.dropna(axis=1), g.fillna(s), d.fillna({"z": w[0]}), GAPPY.fillna(w[1])
g.ffill(), g.bfill(limit=1), g.combine_first(s), g.isna(), pd.notna(g), g.count(), d.count(), g.hasnans
s.where(s > 0), s.mask(s > 0, w[0]), X.where(X > 0, s), m.where(m > 0.5, -m), X.where(s > 0, 0), s.where(X[::-1] > 0, g)
s.shift(2), d.shift(-1), s.shift(1, fill_value=w[0]), g.diff(), m.diff(axis=1), s.pct_change(2), t.shift(1, freq="D")
s.reindex([0, 1, 50]), d.reindex([0, 50]), s.sort_index(), d.reset_index(), d.set_index("site").drop(columns="n")
s.sort_values(), d.sort_values(["site", "y"], ascending=False), d.sort_values("n"), s.nlargest(3), d.drop_duplicates("site")
d.merge(SITES), pd.merge(DATA, SITES.assign(w=w), on="site", how="outer"), DATA.join(m), d.join(SITES.set_index("site"), on="site")
d.pivot(index="day", columns="site", values="y"), m.stack(), m.stack().unstack(0), m.T, m.melt(), s.to_frame("s")
d.pivot_table("y", "site", "kind", observed=True), d.pivot_table(["y", "z"], "site", aggfunc="sum")
[r.y * r.n for r in d.itertuples()], [r["y"] for _, r in d.iterrows()], list(s), s.to_dict(), dict(m.items())
s.__array__(), s.values, m.to_numpy(), np.asarray(g), d[["n", "y"]].values, np.concatenate([s, g]), np.stack([d.y, d.x]), d.values[0, -1]
DATA.site.map({"a": w[0], "b": w[1]}), DATA.site.map(pd.Series(w, list("abc"))), (1 / g).replace([np.inf, np.nan], 0)
k = 2; d.query("n > @k"), d.query("y > 0 and site == 'a'"), d.eval("sin(y) * x"), d.sample(3, random_state=0)
g.interpolate(), g.set_axis(DAYS).interpolate("time", limit=1), t.asfreq("D").interpolate()
"""

ARITHMETIC = """
s + g[::-2], X[2:] * s, s[1:] - s[:-1], 2**s, A[:, 0] / s, s // 0.3, s % 0.3, -s, s * list(range(8))
m * w, m - m.mean(), m + m.iloc[2:, 1:], DATA[["n", "x"]] * w[0], m / A, m.a * m.T
s.add(g[1:], fill_value=0), X.mul(w[0]), m.sub(s, axis=0), m.div(m.sum(axis=1), axis=0), s.rsub(1), m.gt(s, axis=0)
u = s.set_axis(DATA.site); u + pd.Series(w, list("abd")), d.set_index(["site", "n"]).y.mul(pd.Series(w, list("abc")), level=0)
np.exp(m), np.maximum(s, X[::-1]), special.expit(s), np.where(s > 0, s, X), np.arctan2(w[0], X), np.diff(s)
s.clip(0), g.clip(GAPPY[::-1], 2), np.clip(X, w[1], 3), m.clip(upper=s, axis=0), s.round(1), s.abs(), s.between(0, 0.5)
(s * 9).astype(int), (s > 0).astype(float), d.iloc[:2, 4:].T.astype(object).astype(float)
s.astype("float32"), d.astype({"y": "float32", "n": float})
m @ w, s @ X.sort_index(), m.T @ m, X.dot(m), w @ m.T, (s > 0) * s, (s > 0).sum(), (m > 0).all(), (s > 9).any()
g.sum(), g.mean(), g.std(), g.var(ddof=0), g.min(), g.median(), g.prod(), g.sem(), g.quantile(0.3), np.std(g), np.sum(g)
g.sum(min_count=9), g.mean(skipna=False), g.quantile([0.2, 0.7]), m.quantile([0.2, 0.7]), m.max(axis=None)
d.mean(numeric_only=True), d[["x", "y", "z"]].std(axis=1), d[["z", "gappy"]].max(axis=1), m.sum(), m.median(axis=1)
g.cumsum(), g.cummax(), m.cumprod(axis=1), np.cumsum(s), s.idxmax(), m.idxmin(axis=1), s.rank(), s.cov(g), m.corr()
g.describe(), d[["n", "y"]].describe([0.1]), np.cos(DAYS.day * w[0] + 1) * s, hasattr(m, "sparse"), pd.api.types.is_scalar(w[0])
DATA.apply(lambda r, k: r.x * k, axis=1, args=(w[0],)), X.apply(np.multiply, args=(w[0],)), d.groupby("site").apply(lambda e, k: e.y.sum() * k, w[0])
s.skew(), g.kurt(), s.autocorr(), X.combine(s, max), DATA.n.where(DATA.n > 2, w[0]), d == "a", m.agg(("max", "min"))
GAPPY.astype("Float64") * w[0], DATA.n.astype("Int64") * w[0], s.groupby(pd.cut(s, [-1, 0, 0.5, 1]), observed=False).sum()
s.apply(lambda v: v * w[0] if v > 0 else 0), X.map(lambda v: v * w[0]), m.map(np.exp), s.apply(np.exp), s.pipe(np.sin)
d.apply(lambda r: r.y * r.n + len(r.site), axis=1), DATA.apply(lambda r: r.x * w[0], axis=1), m.apply(lambda c: c / c.sum())
m.agg(["sum", "max"]), s.agg("mean"), m.apply(np.sum, axis=1), m.transform(lambda c: c - c.mean()), s.map(lambda v: v > 0)
"""

GROUPS = """
by = d.groupby("site"); by.y.sum(), by["z"].mean(), by[["x", "y"]].var(), by.z.std(), by.y.min(), by.z.max(), by.z.count()
by = d.groupby(["site", "kind"], observed=False); by.y.sum(), by.z.mean(), by.y.prod(), by.z.median(), by.size()
d.groupby("site", as_index=False, sort=False).mean(numeric_only=True), d.groupby("n", as_index=False).y.sum()
s.groupby(DATA.site).sum(), m.groupby(GAPPY > 0).sem(), s.groupby(GAPPY).sum(), X.groupby(s > 0).mean(), s.groupby(s > 0).quantile(0.3)
by = d.groupby("site"); by.z.cumsum(), by.y.cummax(), by.y.shift(), by.y.diff(), by.z.first(), by.z.ffill(), by.head(1), by.nth(1)
by = d.groupby("site"); d["u"] = d.y - by.y.transform("mean"); by.u.transform("std"), by.z.transform(lambda v: v / v.sum())
by = d.groupby("site"); by.y.agg(["sum", "std"]), by.agg({"y": "mean", "n": "max", "z": ["min", "count"]}), by.agg(a=("y", "sum"), b=("x", "mean"))
by = d.groupby("site"); by[["y", "z"]].agg(["sum", "mean"]), by.y.agg(lambda v: v.max() - v.min()), by.agg({"y": ["first", np.sum]})
d.groupby("site").apply(lambda e: (e.y * e.x).sum()), DATA.groupby("site").apply(lambda e: pd.Series({"v": e.x.sum() * w[0]}))
[(k, e) for k, e in d.groupby("site")], d.groupby("site").get_group("a"), d.groupby("site").filter(lambda e: e.y.sum() > 0)
t.resample("3D").sum(), t.resample("3D").mean(), t.resample("W").std(), t.resample("D").ffill(), d.resample("W", on="day").y.max()
d.groupby(pd.Grouper(key="day", freq="4D")).y.mean(), t.groupby(t.index.day_of_week).sum(), t.resample("W").agg(["sum", "min"])
s.rolling(3).sum(), g.rolling(3, min_periods=1).mean(), s.rolling(4, center=True).var(), g.rolling(5, 2).std(), m.rolling(2).max()
t.rolling("3D").mean(), t.rolling("3D", closed="left").sum(), d.rolling("4D", on="day").y.sum(), s.rolling(3, step=2).median()
g.expanding().mean(), s.expanding(3).std(), s.rolling(3).apply(lambda v: v @ w, raw=True), d.groupby("site").y.rolling(2).mean()
d.groupby("site", sort=False).z.ewm(span=2).std(), d.set_index("day").groupby("site").y.resample("W").sum(), t[::-1].resample("3D").max()
X.ewm(alpha=w[1]).mean(), g.ewm(span=2 + w[0]).mean(), m.ewm(halflife=w[2], adjust=False).mean()
s.ewm(span=3).mean(), g.ewm(alpha=0.3, adjust=False).mean(), g.ewm(com=2, min_periods=2).var(), m.ewm(halflife=2).std()
"""

CASES = [
    line for line in (BUILDING + WRITING + SELECTING + ARITHMETIC + GROUPS).splitlines() if line
]
