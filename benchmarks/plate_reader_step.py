"""Time a training step of the plate reader against PyTorch's.

`docs/reference/performance.md` has the method.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from memory import peak_megabytes

import pyjdiff as pjd

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import plate_reader


def batch():
    rng = np.random.default_rng(0)
    lengths = np.array([8, 7, 5, 8, 6])
    labels = rng.integers(1, 70, (5, 8)) * (np.arange(8) < lengths[:, None])
    return rng.random((5, 1, 64, 256), np.float32), labels, lengths


def initial_parameters():
    return plate_reader.plate_reader().init(np.random.default_rng(0), batch()[0])


def pyjdiff_step(parameters):
    """Start the library, and then yield the loss of one step after another."""
    yield pjd.grad(np.sin)(0.0)
    net, optimiser, data, params = (
        plate_reader.plate_reader(),
        pjd.optim.Adam(),
        batch(),
        parameters(),
    )
    step = plate_reader.training_step(net, optimiser)
    buffers, state = net.init_buffers(data[0]), optimiser.init(params)
    while True:
        params, buffers, state, loss = step(params, buffers, state, *data)
        yield float(loss)


def pytorch_step(parameters, channels_last=False):
    import plate_reader_torch
    import torch

    yield torch.sin(torch.zeros((), requires_grad=True)).backward()
    module = plate_reader_torch.plate_reader(plate_reader.BLOCKS)
    module.load_state_dict(pjd.tree.map(torch.from_numpy, parameters()), strict=False)
    if channels_last:
        module.to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(module.parameters(), fused=True)
    step, data = plate_reader_torch.training_step(module, optimiser), map(torch.from_numpy, batch())
    step = functools.partial(step, *data)
    while True:
        yield step()


LIBRARIES = {
    "pyjdiff": pyjdiff_step,
    "PyTorch": pytorch_step,
    "PyTorch, channels last": functools.partial(pytorch_step, channels_last=True),
}


def measure(library, parameters, seconds):
    steps = LIBRARIES[library](lambda: pjd.nn.load(parameters))
    next(steps)
    started, start = peak_megabytes(), time.perf_counter()
    losses = [next(steps)]
    first = time.perf_counter() - start
    losses.append(next(steps))
    for _ in ("warm-up", "timing"):
        times, deadline = [], time.perf_counter() + seconds
        while not times or time.perf_counter() < deadline:
            start = time.perf_counter()
            next(steps)
            times.append(1e3 * (time.perf_counter() - start))
    peak = peak_megabytes()
    row = [statistics.median(times), min(times), first, peak, peak - started]
    return {"row": row, "losses": losses}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="warm-up, and then timing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs=2, metavar=("LIBRARY", "FILE"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(*options.only, options.seconds)))
        return
    runs = {library: [] for library in LIBRARIES}
    with tempfile.TemporaryDirectory() as folder:
        pjd.nn.save(file := Path(folder, "parameters.safetensors"), initial_parameters())
        for _ in range(options.rounds):
            for library, found in runs.items():
                command = [sys.executable, __file__, *sys.argv[1:], "--only", library, file]
                found.append(json.loads(subprocess.check_output(command)))
    print("| library | step ms | fastest ms | first step s | peak MB | of which after start-up |")
    print("|---|--:|--:|--:|--:|--:|")
    for library, found in runs.items():
        np.testing.assert_allclose(found[0]["losses"], runs["PyTorch"][0]["losses"], rtol=1e-3)
        row = np.median([run["row"] for run in found], axis=0)
        print("| {} | {:.0f} | {:.0f} | {:.1f} | {:.0f} | {:.0f} |".format(library, *row))


if __name__ == "__main__":
    main()
