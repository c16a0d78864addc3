"""`scipy.signal`: filters with feedback."""

import functools
import inspect
from typing import Any

import numpy as np
from scipy import signal

from pyjdiff._ext.scipy.arrays import as_signed_float, require_finite
from pyjdiff._ext.scipy.correlation import extended
from pyjdiff._ext.scipy.kernels import in_python
from pyjdiff._ext.scipy.linear_maps import LinearMap, solution
from pyjdiff._ext.scipy.signal import convolved
from pyjdiff._ir.primitives import UPPER
from pyjdiff._numpy.arguments import promoted, require
from pyjdiff._numpy.containers import holds_differentiated
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements_rounding
from pyjdiff._numpy.host_calls import may_call_python
from pyjdiff._numpy.linalg import solve_matrices
from pyjdiff._numpy.shapes import static

#: A recurrence takes this many samples at a time, as one triangular system.
_BLOCK = 128
#: The program grows with the blocks, so SciPy filters a signal of more samples than this.
_LONGEST_IN_BLOCKS = 2**14


def _is_for_scipy(count: int) -> bool:
    return count > _LONGEST_IN_BLOCKS and may_call_python()


def _all_poles(transposed: bool, forcing: Any, a: Any) -> Any:
    time = slice(None, None, -1 if transposed else 1)
    return signal.lfilter([1.0], a, forcing[time], 0)[time]


def _sections(transposed: bool, x: Any, states: Any, sections: Any) -> tuple[Any, Any]:
    """The columns of `x` through normalised filters, each a row of `b` and then `a`."""
    count, delays = len(x), states.shape[1]
    if not transposed and delays == 2:
        return signal.sosfilt(sections, x, 0, states)
    if not transposed:
        y, state = signal.lfilter(*np.split(sections[0], 2), x, 0, states[0])
        return y, state[None]
    # Time runs backwards here, from the final state, which stands for samples after the last.
    x, initial = x[::-1], np.empty_like(states)
    for i in reversed(range(len(sections))):
        (b, a), final = np.split(sections[i], 2), states[i, ::-1]
        lags = delays + np.arange(delays)[:, None] - np.arange(delays)
        of_b, of_a = (np.append(taps, np.zeros(delays))[lags] @ final for taps in (b, a))
        forcing = signal.lfilter([1.0], a, x, 0, -of_a)[0]
        initial[i] = np.concatenate([final, forcing[-delays:]])[::-1][:delays]
        x = np.stack([np.convolve(column, b)[:count] for column in forcing.T], 1)
        x[:delays] += of_b[:count]
    return x[::-1], initial


def _by_scipy(f: Function, sections: Array, x: Array, states: Array | None) -> list[Array]:
    """The result and the final states. Time is the first axis of `x`, and the second of those."""
    shape = (len(sections), sections.shape[1] // 2 - 1, *x.shape[1:])
    states = np.zeros(shape, x.dtype) if states is None else np.broadcast_to(states, shape)
    operands = x.reshape(len(x), -1), states.reshape(*shape[:2], -1), sections
    y, final = LinearMap(f, _sections, count=2).of_all(*operands)
    return [y.reshape(x.shape), final.reshape(shape)]


def _recurrence(a: Array, forcing: Array) -> Array:
    """The `y` whose convolution with `a`, down each column, begins with `forcing`."""
    order, count = len(a) - 1, len(forcing)
    if _is_for_scipy(count):

        def product(y: Array) -> Array:
            return convolved(y, a[:, None], "full", [0])[:count]

        return solution(LinearMap(signal.lfilter, _all_poles), product, forcing, [a])
    block = max(min(_BLOCK, count), order)
    # Time runs upwards: NumPy solves an upper triangle by substitution, without pivoting.
    lags = np.arange(block + order) - np.arange(block)[:, None]
    band = np.where((lags >= 0) & (lags <= order), a[np.clip(lags, 0, order)], 0)
    within, carried = band[:, :block], band[:, block:]
    forcing = extended(forcing, {0: (0, -count % block)}, "constant")[::-1]
    solved: list[Array] = []
    for part in reversed(np.split(forcing, len(forcing) // block)):
        known = part - carried @ solved[-1][:order] if solved else part
        solved.append(solve_matrices(within, known, UPPER))
    return np.concatenate(solved[::-1])[::-1][:count]


@implements_rounding(signal.lfilter)
def _lfilter(b: Any, a: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    given = [as_float(value) for value in (b, a, x, zi) if value is not None]
    b, a, x, *state = [np.atleast_1d(value) for value in promoted(*given)]
    if not x.size:
        raise NoRule("an empty array")
    require_finite(b, a, x, *state)
    require(a[0] != 0, "a leading coefficient of zero")
    b, a, axis = b / a[0], a / a[0], static(axis)
    x = np.moveaxis(x, axis, 0)
    count, lanes, delays = len(x), x.shape[1:], max(len(a), len(b)) - 1
    if _is_for_scipy(count) and len(a) > 1 and not holds_differentiated((b, a)):
        taps = np.concatenate([np.pad(part, (0, delays + 1 - len(part))) for part in (b, a)])
        initial = np.moveaxis(state[0], axis, 0) if state else None
        y, final = _by_scipy(signal.lfilter, taps[None], x, initial)
        y = np.moveaxis(y, 0, axis)
        return [y, np.moveaxis(final[0], 0, axis)] if state else y

    def through(taps: Array, columns: Array) -> Array:
        full = convolved(columns, taps[:, None], "full", [0])
        return extended(full, {0: (0, delays + 1 - len(taps))}, "constant")

    forcing = through(b, x.reshape(count, -1))
    if state and delays:
        initial = np.broadcast_to(np.moveaxis(state[0], axis, 0), (delays, *lanes))
        forcing = forcing + extended(initial.reshape(delays, -1), {0: (0, count)}, "constant")
    y = _recurrence(a, forcing[:count]) if len(a) > 1 else forcing[:count]
    parts = [y, (forcing - through(a, y))[count:]] if state else [y]
    parts = [np.moveaxis(part.reshape(len(part), *lanes), 0, axis) for part in parts]
    return parts if state else parts[0]


@implements_rounding(signal.sosfilt)
def _sosfilt(sos: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    sections, states = np.atleast_2d(as_float(sos)), []
    require(sections[:, 3] == 1, "sections that are not normalised")
    x, axis = as_float(x), static(axis) % np.ndim(x)
    if x.size and _is_for_scipy(x.shape[axis]) and not holds_differentiated(sections):
        sections, x, *given = promoted(sections, x, *([] if zi is None else [as_float(zi)]))
        initial = np.moveaxis(given[0], axis + 1, 1) if given else None
        y, final = _by_scipy(signal.sosfilt, sections, np.moveaxis(x, axis, 0), initial)
        y = np.moveaxis(y, 0, axis)
        return (y, np.moveaxis(final, 1, axis + 1)) if given else y
    for i, section in enumerate(sections):
        if zi is None:
            x = _lfilter(section[:3], section[3:], x, axis)
        else:
            x, state = _lfilter(section[:3], section[3:], x, axis, as_float(zi)[i])
            states.append(state)
    return x if zi is None else (x, np.stack(states))


def _both_ways(f: Function, /, *args: Any, **kwargs: Any) -> Array:
    call = inspect.signature(f).bind(*args, **kwargs)
    call.arguments["x"] = as_signed_float(call.arguments["x"])
    return in_python(f, *call.args, **call.kwargs)


for _f in (signal.filtfilt, signal.sosfiltfilt):
    implements_rounding(_f)(functools.partial(_both_ways, _f))
