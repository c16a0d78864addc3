"""Time a whole training step of the forecaster against PyTorch's.

`docs/reference/performance.md` has the method.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from memory import peak_megabytes

import pyjdiff as pjd

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import forecaster

BATCH, HORIZONS = 32, 24


def problem(steps):
    """Parameters, a batch and targets. They are drawn by NumPy, so that Julia does not start."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.standard_normal(shape, np.float32)

    batch = {
        "past": draw(BATCH, steps),
        "static": draw(BATCH, 3),
        "dynamic": draw(BATCH, steps, 4),
        "future": draw(BATCH, HORIZONS, 2),
    }
    model = forecaster.Forecaster(HORIZONS)
    decoder = {
        "0.weight": draw(128, 100 + 2 * HORIZONS),
        "0.bias": draw(128),
        "2.weight": draw(3 * HORIZONS, 128),
        "2.bias": draw(3 * HORIZONS),
    }
    params = {
        "encoder": model.encoder.init(rng, forecaster.encoder_input(batch)),
        "decoder": {name: array / 20 for name, array in decoder.items()},
    }
    return model, params, batch, draw(BATCH, HORIZONS)


def pyjdiff_step(model, params, batch, targets):
    pjd.grad(np.sin)(0.0)
    optimiser = pjd.optim.Adam()
    compiled, state = forecaster.training_step(model, optimiser), optimiser.init(params)

    def step():
        nonlocal params, state
        params, state, loss = compiled(params, state, batch, targets)
        return float(loss)

    return step


def pytorch_step(model, params, batch, targets):
    import forecaster_torch
    import torch

    torch.sin(torch.zeros((), requires_grad=True)).backward()
    module = forecaster_torch.TorchForecaster(params, model.quantiles)
    step = forecaster_torch.training_step(module, torch.optim.Adam(module.parameters(), fused=True))
    batch, targets = pjd.tree.map(torch.from_numpy, (batch, targets))
    return lambda: step(batch, targets)


LIBRARIES = {"pyjdiff": pyjdiff_step, "PyTorch": pytorch_step}


def measure(library, steps, seconds):
    step = LIBRARIES[library](*problem(steps))
    started, losses = peak_megabytes(), [step() for _ in range(3)]
    for _ in ("warm-up", "timing"):
        times, deadline = [], time.perf_counter() + seconds
        while not times or time.perf_counter() < deadline:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    peak = peak_megabytes()
    return {"row": [1e3 * statistics.median(times), peak, peak - started], "losses": losses}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=168, help="length of the past")
    parser.add_argument("--seconds", type=float, default=3, help="warm-up, and then timing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=LIBRARIES, help="measure one, here, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options.steps, options.seconds)))
        return
    runs = {library: [] for library in LIBRARIES}
    for _ in range(options.rounds):
        for library, found in runs.items():
            command = [sys.executable, __file__, *sys.argv[1:], f"--only={library}"]
            found.append(json.loads(subprocess.check_output(command)))
    np.testing.assert_allclose(*[found[0]["losses"] for found in runs.values()], rtol=1e-4)
    print("| library | step ms | peak MB | of which after start-up |\n|---|--:|--:|--:|")
    for library, found in runs.items():
        milliseconds, peak, growth = np.median([run["row"] for run in found], axis=0)
        print(f"| {library} | {milliseconds:.3g} | {peak:.0f} | {growth:.0f} |")


if __name__ == "__main__":
    main()
