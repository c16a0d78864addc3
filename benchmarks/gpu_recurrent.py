"""Time recurrent layers on a GPU against PyTorch with cuDNN, plain and replayed as a CUDA graph.

It runs saved gradient programs, and so needs no Julia. See `docs/reference/performance.md`.
"""

import argparse
import functools
import statistics
import time
from pathlib import Path

import numpy as np
from workloads import RECURRENT

import pyjdiff as pjd

PROGRAMS = Path(__file__).parents[1] / "tests" / "gpu" / "programs"
TORCH_DEVICE = "cuda"
NARROW = ("forecast_encoder", "ocr_head", "one_sequence")
ROUNDS = 5


def problem(name):
    """The layer, and its parameters and input."""
    kind, steps, batch, width, hidden, layers, bidirectional = RECURRENT[name]
    layer, rng = getattr(pjd.nn, kind)(hidden, layers, bidirectional), np.random.default_rng(0)
    x = rng.normal(size=(steps, batch, width)).astype(np.float32)
    return layer, (layer.init(rng, x), x)


def gradient_of(layer):
    return pjd.value_and_grad(lambda params, x: np.sum(layer(params, x)[0] ** 2), (0, 1))


def programs():
    """For each size, the function to save as a program, and its arguments."""
    problems = {name: problem(name) for name in RECURRENT}
    return {name: (gradient_of(layer), args) for name, (layer, args) in problems.items()}


def torch_call(layer, params, x):
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    module = getattr(torch.nn, type(layer).__name__)(
        x.shape[-1], layer.hidden_size, layer.num_layers, bidirectional=layer.bidirectional
    )
    module.load_state_dict({name: torch.tensor(value) for name, value in params.items()})
    weights = dict(module.to(TORCH_DEVICE).named_parameters())
    x = torch.tensor(x, device=TORCH_DEVICE, requires_grad=True)

    def call():
        value = module(x)[0].square().sum()
        *slopes, dx = torch.autograd.grad(value, [*weights.values(), x])
        return value.detach(), (dict(zip(weights, slopes)), dx)

    return call


def as_graph(call):
    import torch

    # What cuDNN and the allocator set up at first use must happen before the capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay(owner_of_the_operands=call):
        graph.replay()
        return results

    return replay


def check_agreement(ours, theirs):
    def check(mine, other):
        other = other.cpu().numpy()
        np.testing.assert_allclose(mine.get(), other, rtol=0, atol=1e-4 * np.max(np.abs(other)))

    pjd.tree.map(check, ours, theirs)


def median_times(calls, seconds):
    """From the start of each call until the device is idle. The first round only warms up."""
    import cupy

    device, rounds = cupy.cuda.Device(), [[[] for _ in calls] for _ in range(1 + ROUNDS)]
    for times_by_call in rounds:
        for call, times in zip(calls, times_by_call):
            device.synchronize()
            deadline = time.perf_counter() + seconds / ROUNDS
            while (start := time.perf_counter()) < deadline or not times:
                call()
                device.synchronize()
                times.append(time.perf_counter() - start)
    return [np.median(np.concatenate(times)) for times in zip(*rounds[1:])]


def measure(name, seconds):
    """The times of pyjdiff, of PyTorch and of PyTorch's graph."""
    layer, args = problem(name)
    ours = functools.partial(pjd.load(PROGRAMS / f"{name}.pjd"), *pjd.to_device(args, 0))
    peers = torch_call(layer, *args), as_graph(torch_call(layer, *args))
    for peer in peers:
        check_agreement(ours(), peer())
    return median_times([ours, *peers], seconds)


def targets(ratios):
    """For each target that `ratios` cover: its name, the ratio measured, and the one to reach."""
    if all(name in ratios for name in NARROW):
        mean = statistics.geometric_mean(ratios[name][0] for name in NARROW)
        yield f"PyTorch / pyjdiff, geometric mean of {', '.join(NARROW)}", mean, 3
    for name, (plain, graph) in ratios.items():
        peer, ratio = ("graph", graph) if name in NARROW else ("PyTorch", plain)
        yield f"{peer} / pyjdiff, {name}", ratio, 1


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"sizes to run (default: {', '.join(RECURRENT)})")
    parser.add_argument("--seconds", type=float, default=1, help="of timing, for each library")
    options = parser.parse_args(argv)
    if unknown := set(options.names) - set(RECURRENT):
        parser.error(f"no size {', '.join(unknown)}; there are {', '.join(RECURRENT)}")

    print("| size | pyjdiff ms | PyTorch ms | graph ms | PyTorch / pyjdiff | graph / pyjdiff |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = {}
    for name in options.names or RECURRENT:
        times = measure(name, options.seconds)
        ratios[name] = [peer / times[0] for peer in times[1:]]
        columns = [*(f"{1e3 * t:.3g}" for t in times), *(f"{r:.2f}" for r in ratios[name])]
        print(f"| {name} | {' | '.join(columns)} |", flush=True)
    print()
    for title, ratio, target in targets(ratios):
        print(f"{title}: {ratio:.2f}, target {target}: {'met' if ratio >= target else 'MISSED'}")


if __name__ == "__main__":
    main()
