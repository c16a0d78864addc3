"""Tries objectives of one package: `python trial.py results.jsonl module objective ...`."""

import argparse
import importlib
import json
import multiprocessing
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np

#: Each slope must agree to this part of itself, plus a hundredth of that part of the largest.
TOLERANCE = 1e-4
#: The outcomes, worst first.
OUTCOMES = ("WRONG", "failed", "refused", "right")


def slopes_agree(found, expected, x, tolerance):
    """Slopes are compared per relative change of `x`, whose elements have unlike units."""
    found, expected = found * np.abs(x), expected * np.abs(x)
    allowed = tolerance * (np.abs(expected) + 0.01 * np.max(np.abs(expected)))
    return bool(np.all(np.abs(found - expected) <= allowed))


def differences(f, x, step):
    steps = np.diag(step * np.abs(x))
    return np.array([(float(f(x + h)) - float(f(x - h))) / (2 * h.sum()) for h in steps])


def reference(f, point):
    """The value, and central differences that a shorter step confirms."""
    x = np.array(point)
    coarse = differences(f, x, 1e-4)
    for step in 3e-5, 1e-5, 3e-6, 1e-6, 3e-7, 1e-7:
        fine = differences(f, x, step)
        if np.any(fine) and slopes_agree(coarse, fine, x, TOLERANCE / 10):
            return float(f(x)), fine
        coarse = fine
    raise ArithmeticError(f"central differences at {point} are zero or do not settle: {coarse}")


def references(f):
    """Computed in another process, so that pyjdiff finds the package's caches empty."""
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return [pool.submit(reference, f, point).result() for point in f.points]


def judge(derivative, cases):
    """The outcome of calling `derivative` on each case in turn, and why."""
    import pyjdiff as pjd

    for point, (value, slopes) in cases:
        x = np.array(point)
        try:
            found_value, found = derivative(x.copy())
            is_right = np.isclose(float(found_value), value, rtol=1e-7, atol=0)
        except pjd.DifferentiationError:
            return "refused", traceback.format_exc()
        except Exception:
            return "failed", traceback.format_exc()
        if not (is_right and slopes_agree(found, slopes, x, TOLERANCE)):
            return "WRONG", f"at {point}: {found_value}, {found}; expected {value}, {slopes}"
    return "right", ""


def afterwards(f, cases):
    """A trace, even a refused one, must leave the package working."""
    point, (value, _) = cases[0]
    try:
        found = float(f(np.array(point)))
    except Exception:
        return "failed", traceback.format_exc()
    if np.isclose(found, value, rtol=1e-7, atol=0):
        return "right", ""
    return "WRONG", f"the plain function now gives {found}, not {value}"


def attempt(f, expected):
    import pyjdiff as pjd

    cases = list(zip(f.points, expected))
    jitted = pjd.jit(pjd.value_and_grad(f))
    modes = {
        "without jit": judge(pjd.value_and_grad(f), cases),
        "with jit": judge(jitted, [*cases, cases[0]]),
        "afterwards": afterwards(f, cases),
    }
    result = {"outcome": min((mode[0] for mode in modes.values()), key=OUTCOMES.index)}
    if result["outcome"] == "right":
        compiled = jitted._compiled
        traced = "traced once" if compiled.traces == 1 else "traced again"
        result["jit"] = traced if any(compiled.programs.values()) else "uncompiled"
        result["traced again because"] = compiled.retraced_because
    return result | {"details": {name: mode for name, mode in modes.items() if mode[0] != "right"}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    parser.add_argument("module")
    parser.add_argument("objectives", nargs="+")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    module = importlib.import_module(f"objectives.{options.module}")
    objectives = [getattr(module, name) for name in options.objectives]
    # All before Julia starts, since a process with Julia in it cannot fork.
    expected = [references(f) for f in objectives]
    for f, numbers in zip(objectives, expected):
        start = time.process_time()
        result = attempt(f, numbers) | {"seconds": round(time.process_time() - start, 1)}
        with open(options.results, "a") as results:
            print(json.dumps(result), file=results)


if __name__ == "__main__":
    main()
