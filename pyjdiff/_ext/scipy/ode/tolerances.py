"""Tolerances that suit a derivative, whose size is not known until it has been solved for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._ir.host import Unfinished, Unsolved

#: The loosest `rtol` of a derivative's solve, and the share of its size that it is held to. Errors
#: add up over the steps: with SciPy's default of 1e-3, to 30% in three turns of an oscillator.
LOOSEST = 1e-6
_TIGHTEST = 1e-9
#: The bounds on the error in a gradient, and in its least element. The error is usually far less.
_WHOLE, _EACH = 3e-4, 1e-2
#: In a system of up to this many equations, each has a size of its own. In a larger one, where some
#: are always next to nothing, each row of sensitivities has.
_FEW = 100

CANCELLED = (
    "A derivative of the solution is lost to rounding: it is what is left of far larger terms, as "
    "around a very narrow edge or peak.",
    "Make that feature wider, or measure the variable from it.",
)


class Tolerances(NamedTuple):
    rtol: float
    #: With a row for each direction.
    atol: Any
    #: The `rtol` before any tightening.
    asked: float

    def sizes_on_path(self, sizes: Any, path: Any) -> Any:
        """The `sizes` of states whose `path` an adjoint equation reads, or how far they vary.

        A gradient may be made of their differences from a level, which `rtol` would hide.
        """
        ranges = (path.max(axis=0) - path.min(axis=0)) * max(1, 10 * LOOSEST / self.asked)
        return np.where(ranges > 1e-12 * sizes, np.minimum(sizes, ranges), sizes)

    def ladder(self) -> list["Tolerances"]:
        """These, and the tighter ones with which an adjoint equation is solved in turn."""
        tighter = (rtol for rtol in (30 * _TIGHTEST, _TIGHTEST) if 2 * rtol < self.rtol)
        return [self, *(self._replace(rtol=x, atol=self.atol * x / self.rtol) for x in tighter)]

    def tightened(self, results: Any, peaks: Any, least: Any = 0) -> "Tolerances | None":
        """New ones, if these allow a large error in results of these sizes.

        That is so if `atol` hides them, or if they are what is left of much larger `peaks` on the
        way, as after a narrow pulse. No `atol` goes below `least`.
        """
        rtol, atol = self.rtol, self.atol
        if (np.maximum(atol, rtol * peaks) <= 10 * LOOSEST * results).all():
            return None  # the usual case, found sooner
        largest = (results / atol).max(axis=1, keepdims=True) * atol
        sizes = np.maximum(results, 1e-9 * largest) if results.size <= _FEW else largest
        sizes = np.maximum(sizes, 1e-14 * peaks)
        wanted = np.maximum(LOOSEST * sizes, least)
        wanted[(sizes <= 1e-280) | (peaks == 0)] = np.inf
        relative = max((wanted / peaks).min(), _TIGHTEST)
        if (atol <= 10 * wanted).all() and rtol <= 10 * relative:
            return None
        rtol = min(rtol, relative)
        return self._replace(rtol=rtol, atol=np.minimum(atol, wanted / 10))


def rtol_for(effects: Any, terms: float) -> float:
    """The loosest that suits an adjoint solve which takes these `effects` from such `terms`.

    An effect is an element of the gradient times its value. The error in each is up to `rtol` of
    the terms, however small it is itself.
    """
    if not (terms and len(effects := effects[effects > 0])):
        return np.inf
    return float(min(_WHOLE * effects.sum(), _EACH * effects.min()) / terms)


def refined(
    solve: Callable[[Tolerances, float], tuple[Any, Any, Any, int]], tolerances: Tolerances
) -> Any:
    """The result of `solve`, repeated until the tolerances suit it.

    That also takes a limit to its steps, and also returns its sizes, its peaks and its steps.
    """
    result, sizes, peaks, count = solve(tolerances, np.inf)
    least = 0
    for _ in range(4):
        if (tighter := tolerances.tightened(sizes, peaks, least)) is None:
            break
        # So small a result may be nothing but rounding, which no number of steps resolves.
        rounding = 1e-16 * np.max(peaks[0])
        is_doubtful = not least and np.min(tighter.atol) < rounding
        try:
            result, sizes, peaks, count = solve(
                tighter, 10 * count + 1000 if is_doubtful else np.inf
            )
            tolerances = tighter
        except Unfinished:
            if not is_doubtful:
                raise
            least = 100 * rounding
    if tolerances.rtol > _TIGHTEST:
        return result
    allowed = 1e-2 * np.maximum(sizes, 1e-2 * np.max(peaks[0]))
    if np.any(_TIGHTEST * peaks > allowed):
        # What has only decayed from its peak is the same with any tolerance.
        looser = solve(tolerances._replace(rtol=10 * _TIGHTEST), np.inf)[1]
        if np.any(abs(looser - sizes) > allowed):
            raise Unsolved(*CANCELLED)
    return result
