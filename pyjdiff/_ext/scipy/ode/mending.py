"""Mending the states of a differentiated solve, where the user's tolerances leave them far off.

The gradient of all that follows a solve is taken at the states that it has returned. It is no
better than those, however well the solve's own derivative is known.
"""

from typing import Any

import numpy as np

from pyjdiff._ext.scipy.ode.systems import Request
from pyjdiff._ext.scipy.ode.tolerances import LOOSEST

#: The share of its size by which a state may be off.
_ALLOWED = 0.02
#: An error of up to this many times `atol` may be of its making.
_HIDDEN = 30


class Screen:
    """Tells which states are worth a finer solve."""

    def __init__(self, request: Request) -> None:
        self._is_loose = bool(np.max(request.rtol) > 10 * LOOSEST)
        self._least = _HIDDEN / _ALLOWED * np.asarray(request.atol)

    def doubts(self, times: Any, t0: float, states: Any) -> bool:
        is_large = abs(states) >= self._least
        if not self._is_loose and is_large.all():
            return False
        has_moved = (states != 0) & (times != t0)[:, None]
        if self._is_loose:
            return bool(has_moved.any())
        # A state that is large both earlier and later is only passing through zero.
        times = times[:, None]
        first = np.where(is_large, times, np.inf).min(axis=0)
        last = np.where(is_large, times, -np.inf).max(axis=0)
        return bool((has_moved & ~is_large & ((times <= first) | (times >= last))).any())


def _beyond(errors: Any, limits: Any) -> Any:
    """From 0 up to the limit, to 1 at twice that. A ramp, so that mended states do not jump."""
    shares = np.divide(errors, limits, out=np.full_like(errors, 2), where=errors < 2 * limits)
    return np.maximum(shares - 1, 0)


def mended(request: Request, states: Any, fine: Any, peaks: Any) -> Any:
    """The `fine` states in place of those that `atol` has hidden.

    If one is off even for the size of its `peaks`, the solve has drifted, and all are replaced.
    """
    errors = abs(states - fine)
    of_atol = 1 - _beyond(errors, _HIDDEN * np.asarray(request.atol))
    hidden = of_atol * _beyond(errors, _ALLOWED * abs(fine))
    drift = np.max((1 - of_atol) * _beyond(errors, _ALLOWED * peaks))
    shares = np.maximum(hidden, drift)
    return (1 - shares) * states + shares * fine
