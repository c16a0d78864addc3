"""What runs the `ode` statement of an integral, whose slope does not depend on the state.

The value is one call of `quad`. Each derivative is a sum of calls, over pieces that are no coarser
than the value's subdivision, and that end at every narrow feature, kink and jump of the integrand.
"""

import functools
import itertools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate

from pyjdiff._ext.scipy.ode.systems import Recent, Sensitivities, System, system_of
from pyjdiff._ext.scipy.ode.tolerances import CANCELLED
from pyjdiff._ir.host import HostFunction, Unsolved
from pyjdiff._numpy.handlers import Function
from pyjdiff._transforms.solvers.jumps import Jump, Slope

Integrand = Callable[[float], Any]
Piece = tuple[float, float]
#: The full output of `quad`: the integral, its error, details, and a message if it has failed.
Report = tuple[Any, ...]

_TOLERANCE = 1.49e-8
#: How many of the value's samples a cell of the survey spans, and how many a piece does.
_PER_CELL, _PER_PIECE = 10, 21
_WAY_OUT = "Raise limit, name the difficult places in points, or split the interval."


class _Samples(NamedTuple):
    """Where the value's solve has evaluated the integrand, in order, and what it has found."""

    places: Any
    values: Any


_samples: Recent[_Samples] = Recent()


def _refuse(what: str, report: Report) -> Unsolved:
    reason = " ".join(report[3].split()) if len(report) > 3 else "it is not finite."
    return Unsolved(f"quad did not converge for {what}: {reason}", _WAY_OUT)


def _has_failed(report: Report) -> bool:
    return len(report) > 3 or not np.isfinite(report[0])


class Quadrature(HostFunction):
    def __init__(self, options: bytes) -> None:
        super().__init__("scipy.integrate.quad", options)
        self.options = pickle.loads(options)
        self._epsabs, self._epsrel = (self.options.get(n, _TOLERANCE) for n in ("epsabs", "epsrel"))
        self.accuracy = min(max(self._epsrel, 1e-10), 1e-3)

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        system = system_of(params, operands)
        if isinstance(system, Sensitivities):
            return [self._derivatives(system)[None], np.zeros(3)]
        report, samples = self._value(system)
        _samples.keep((self, system.key()), samples)
        return [system.start[None] + report[0], np.array([report[1], len(samples.places), 0.0])]

    def _value(self, system: System) -> tuple[Report, _Samples]:
        slope, seen = system.evaluator(), {}

        def integrand(x: float) -> Any:
            seen[x] = value = slope(x, system.start)[0]
            return value

        report = integrate.quad(integrand, system.t0, system.t1, full_output=1, **self.options)
        if _has_failed(report):
            raise _refuse("the integral", report)
        return report, _Samples(*np.reshape(sorted(seen.items()), (-1, 2)).T)

    def _derivatives(self, system: Sensitivities) -> Any:
        original, (a, b) = system.original, sorted((system.t0, system.t1))
        if a == b:
            return system.start
        samples = _samples.recall((self, original.key()), lambda: self._value(original)[1])
        weight = _Weight(self.options.get("weight"), self.options.get("wvar"), a, b)
        cuts, poles, jumps = self._cuts(system, samples, a, b)
        terms, gaps = np.zeros(len(system.start)), []
        for jump in jumps:
            span = samples.places[-1] - samples.places[0]
            if saltation := jump.saltation(np.zeros(system.lower, bool), span, is_flow=False):
                change = weight.at(jump.time) * saltation.slope_change
                terms = system.after_jump(terms, saltation._replace(slope_change=change))
                if jump.is_blurred:  # its spike is in that term already
                    gaps.append((jump.time - 64 * jump.width, jump.time + 64 * jump.width))
        ends = {a, b, *filter(weight.allows_cut, cuts), *np.clip(np.ravel(gaps), a, b)}
        pieces = [
            (start, stop)
            for start, stop in itertools.pairwise(sorted(ends))
            if not any(low <= start and stop <= high for low, high in gaps)
        ]
        slope = system.evaluator()
        at = functools.cache(lambda x: slope(x, system.start))

        def total(i: int, size: float) -> tuple[float, float]:
            return self._total(lambda x: at(x)[i], pieces, weight, size, poles)

        sizes = _estimated_sizes(at, pieces)
        totals, errors = np.transpose([total(i, size) for i, size in enumerate(sizes)])
        if not np.isfinite(totals := totals + terms).all():
            raise _refuse("a derivative of the integral", ())
        negligible = max(1e-4 * np.max(abs(totals[: system.lower])), self._epsabs)
        if np.any(errors > np.maximum(1e-2 * abs(totals), negligible)):
            raise Unsolved(*CANCELLED)
        return system.start + np.sign(system.t1 - system.t0) * totals

    def _cuts(
        self, system: Sensitivities, samples: _Samples, a: float, b: float
    ) -> tuple[list[float], list[float], list[Jump]]:
        """The places at which pieces end, those that are poles, and the jumps that move."""
        slope, places = Slope(system.derivation), samples.places

        def points(places: Any) -> Any:
            return np.pad(np.reshape(places, (-1, 1)), ((0, 0), (0, system.lower)))

        # An end is surveyed only if the integrand has a value there.
        limits = [x for x in (a, b) if np.isfinite(x) and np.isfinite(slope.at(points(x)[0])).all()]
        outermost = [x for x, end in zip(places[[0, -1]], (a, b)) if end not in limits]
        edges = np.unique([*limits, *outermost, *places[_PER_CELL:-1:_PER_CELL]])
        means = np.trapezoid(abs(samples.values), places, axis=0) / (places[-1] - places[0] or 1)
        least = np.pad(np.nan_to_num(np.ravel(means)), (0, system.lower - means.size))
        if len(edges) < 2:
            return [], [], []
        survey, jumps = slope.survey(points(edges[:-1]), points(edges[1:]), least)

        def place(segment: int, share: float) -> float:
            return float(survey.point(segment, share)[0])

        lengths = np.diff(edges)
        given = self.options.get("points")
        # QUADPACK extrapolates towards a singular end of a piece; a cut close by spoils that.
        exact = [(x, 1e-12 * abs(x)) for x in (a, b, *np.ravel([] if given is None else given))]
        exact = [(x, reach) for x, reach in exact if a <= x <= b and np.isfinite(x)]
        cuts, poles = {x for x, _ in exact}, []
        for found in survey.breaks:
            x, length = place(found.segment, found.place), lengths[found.segment]
            if all(abs(x - other) > 4 * found.width * length for other in cuts):
                cuts.add(x)
            exact.append((x, 0 if found.jump.any() else 1e-6 * length))
            if found.is_singular:
                poles.append(min(cuts, key=lambda cut: abs(cut - x)))
        poles += [end for end in (a, b) if end not in limits]
        others = [
            *places[_PER_PIECE : 1 - _PER_PIECE : _PER_PIECE],
            *(place(*kink) for kink in survey.kinks),
            *_graded([(place(i, low), place(i, high)) for i, low, high in survey.features]),
        ]
        if exact:
            centres, reaches = np.array(exact).T
            others = [x for x in others if np.all(abs(x - centres) > reaches)]
        ordered = np.array(sorted(x for x in cuts.union(others) if a < x < b))
        is_distinct = np.diff(ordered, prepend=-np.inf) > 1e-13 * abs(ordered)
        return ordered[is_distinct].tolist(), poles, jumps

    def _total(
        self, f: Integrand, pieces: list[Piece], weight: "_Weight", size: float, poles: list[float]
    ) -> tuple[float, float]:
        """The integral of `f`, whose magnitude has about the integral `size`, and its rounding."""
        shared = {n: x for n, x in self.options.items() if n in ("limit", "limlst", "maxp1")}
        epsrel = max(self._epsrel, 1e-13)
        # The user's absolute tolerance is for the value, and may be far more than all of this.
        epsabs = max(min(self._epsabs, max(epsrel, _TOLERANCE) * size) / len(pieces), 1e-300)

        def over(piece: Piece, epsabs: float, epsrel: float) -> Report:
            integrand, limits, options = weight.over(f, *piece)
            options |= shared | {"epsabs": epsabs, "epsrel": epsrel, "full_output": 1}
            return integrate.quad(integrand, *limits, **options)

        reports = [over(piece, epsabs, epsrel) for piece in pieces]
        size = max(size, sum(abs(report[0]) for report in reports if not _has_failed(report)))
        # Where the pieces nearly cancel, as around a narrow peak, each must be more exact.
        left = max(abs(sum(report[0] for report in reports)), 1e-5 * size)
        wanted = max(epsrel, _TOLERANCE) * left
        # In a very narrow piece, the variable itself has few digits.
        coarseness = [
            1e-16 * min(abs(a), abs(b)) / (b - a) if b - a < np.inf else 0 for a, b in pieces
        ]
        for i, piece in enumerate(pieces):
            share = max(epsrel, min(100 * coarseness[i], 1e-4))
            loosely = functools.partial(
                over, epsabs=max(self._epsabs, share * size, 1e-300), epsrel=epsrel
            )
            if wider := _beside_pole(i, pieces, reports, loosely, poles):
                reports[i] = wider
            elif _has_failed(reports[i]):  # it may be no more than rounding
                reports[i] = loosely(piece)
                if _has_failed(reports[i]):
                    raise _refuse("a derivative of the integral", reports[i])
            elif reports[i][1] > 100 * wanted:
                again = over(piece, wanted, 1e-13)
                reports[i] = reports[i] if _has_failed(again) else again
        parts = np.array([report[0] for report in reports])
        return parts.sum(), float(abs(parts) @ coarseness)


class VectorQuadrature(Quadrature):
    """Its value is one call of `quad_vec`. Each element of a derivative still has its own test."""

    def _value(self, system: System) -> tuple[Report, _Samples]:
        slope, seen = system.evaluator(), {}

        def integrand(x: float) -> Any:
            seen[x] = value = np.array(slope(x, system.start))
            return value.copy()

        limits = system.t0, system.t1
        total, error, details = integrate.quad_vec(
            integrand, *limits, full_output=True, **self.options
        )
        if not (details.success and np.isfinite(total).all()):
            raise Unsolved(f"quad_vec did not converge: {details.message}", _WAY_OUT)
        places = sorted(seen)
        return (total, error), _Samples(np.array(places), np.array([seen[x] for x in places]))


def _beside_pole(
    i: int, pieces: list[Piece], reports: list[Report], over: Function, poles: list[float]
) -> Report | None:
    """A report for piece `i`, if it is too narrow for the extrapolation to a pole at its end.

    It is what the pieces beyond leave of a wider one.
    """
    for pole, end, way in ((*pieces[i], 1), (*pieces[i][::-1], -1)):
        if pole not in poles or abs(end - pole) >= 0.1 * abs(pole):
            continue
        extents, beyond = [], 0.0
        for j in range(i + way, len(pieces) if way > 0 else -1, way):
            if (far := pieces[j][way > 0]) in poles or np.isinf(far) or _has_failed(reports[j]):
                break
            extents.append((far, beyond := beyond + reports[j][0]))
        for far, beyond in extents[::-4]:
            # One call must find all that those pieces have found.
            if abs(over((min(end, far), max(end, far)))[0] - beyond) > 1e-6 * abs(beyond):
                continue
            if not _has_failed(whole := over((min(pole, far), max(pole, far)))):
                return whole[0] - beyond, whole[1]
    return None


def _graded(features: list[Piece]) -> list[float]:
    """Cuts at and just beyond the ends of `features`, whose flanks a long piece would miss."""
    ends = np.unique(features)
    cuts = ends.tolist()
    for low, high in features:
        for end, width in ((low, low - high), (high, high - low)):
            shares = (ends - end) / width
            if not np.any((shares >= 1) & (shares <= 8)):
                cuts.append(end + 4 * width)
    return cuts


def _estimated_sizes(at: Integrand, pieces: list[Piece]) -> Any:
    """About the integral of each element's magnitude. Too low a figure only costs work."""
    total: Any = 0
    for a, b in pieces:
        if not np.isfinite(b - a):
            end = a if np.isfinite(a) else b if np.isfinite(b) else 0.0
            a, b = (end, end + 1) if b == np.inf else (end - 1, end)
        values = np.abs([at(a + share * (b - a)) for share in (0.23, 0.61, 0.83)])
        total = total + (b - a) * np.median(np.nan_to_num(values, posinf=0), axis=0)
    return total


class _Weight(NamedTuple):
    """The `weight` and `wvar` of `quad`, for an integral from `a` up to `b`."""

    name: str | None
    wvar: Any
    a: float
    b: float

    def allows_cut(self, x: float) -> bool:
        return self.name != "cauchy" or abs(x - self.wvar) > 1e-9 * (self.b - self.a)

    def _sides(self, x: float, has_left: bool, has_right: bool) -> float:
        """The factors of an algebraic weight that are singular at `a` and at `b`."""
        total, logs = np.float64(1), str(self.name).partition("-log")[1:]
        sides = (has_left, x - self.a, "a"), (has_right, self.b - x, "b")
        for (is_wanted, distance, end), power in zip(sides, self.wvar):
            if is_wanted:
                has_log = logs[0] and logs[1] in ("", end)
                total *= np.float64(distance) ** power * (np.log(distance) if has_log else 1)
        return float(total)

    def at(self, x: float) -> float:
        if self.name in ("cos", "sin"):
            return float(getattr(np, self.name)(self.wvar * x))
        with np.errstate(all="ignore"):
            if self.name == "cauchy":
                return float(1 / np.float64(x - self.wvar))
            return self._sides(x, True, True) if self.name else 1.0

    def over(self, f: Integrand, a: float, b: float) -> tuple[Integrand, Any, dict[str, Any]]:
        """The integrand, the limits and the options of `quad` for one piece."""
        if self.name is None:
            if np.isfinite(a) == np.isfinite(b):
                return f, (a, b), {}
            # QUADPACK expects a tail to decay over a distance of about 1.
            unit = max(abs(a if np.isfinite(a) else b), 1)
            return lambda u: unit * f(unit * u), (a / unit, b / unit), {}
        if not self.name.startswith("alg"):
            return f, (a, b), {"weight": self.name, "wvar": self.wvar}
        is_first, is_last = a == self.a, b == self.b
        has_a = is_first and self.name in ("alg-loga", "alg-log")
        has_b = is_last and self.name in ("alg-logb", "alg-log")
        name = ("alg", "alg-loga", "alg-logb", "alg-log")[has_a + 2 * has_b]
        options = {"weight": name, "wvar": (self.wvar[0] * is_first, self.wvar[1] * is_last)}

        def integrand(x: float) -> Any:
            return f(x) * self._sides(x, not is_first, not is_last)

        return integrand, (a, b), options if is_first or is_last else {}
