"""Forecast tomorrow's half-hourly electricity demand in England and Wales.

The data are Taylor's twelve weeks of the summer of 2000, as pmdarima ships them. The model of
forecaster.py trains on the first eight; the next two are for choosing settings, and the last two
are held out. Run it again after an interruption, and it resumes from the last finished epoch.
"""

import argparse
from pathlib import Path

import numpy as np
from forecaster import Forecaster, training_step
from matplotlib.figure import Figure
from pmdarima.datasets import load_taylor
from tqdm import tqdm

import pyjdiff as pjd

DAY, WEEK = 48, 336
PAST, BATCH = DAY, 32
VALIDATION, HELD_OUT = 8 * WEEK, 10 * WEEK
#: Errors are logarithms of ratios; this makes them of about unit size.
SCALE = 50


def windows(demand, origins):
    """What is known just before each of `origins`, as a batch.

    The target is the error of repeating last week, so forecasting 0 is the naive forecast.
    """
    past, ahead = origins[:, None] + np.arange(-PAST, 0), origins[:, None] + np.arange(DAY)
    angle = 2 * np.pi * past / DAY
    last_week = np.log(demand[ahead - WEEK] / demand[origins - WEEK - 1, None])
    batch = {
        "past": weekly_change(demand, past),
        "static": np.eye(7)[origins // DAY % 7],
        "dynamic": np.stack([np.sin(angle), np.cos(angle)], axis=2),
        "future": last_week[:, :, None],
    }
    return pjd.tree.map(lambda array: array.astype(np.float32), batch)


def weekly_change(demand, times):
    return (SCALE * np.log(demand[times] / demand[times - WEEK])).astype(np.float32)


def forecast(model, params, demand, start, stop):
    """Quantiles for each half-hour from `start` to `stop`, as issued at the midnight before."""
    change = model(params, windows(demand, np.arange(start, stop, DAY)))
    quantiles = np.sort(change.reshape(stop - start, -1), axis=1)
    return demand[start - WEEK : stop - WEEK, None] * np.exp(quantiles / SCALE)


def percentage_error(actual, predicted):
    return 100 * np.mean(np.abs(predicted / actual - 1))


def train(model, demand, epochs, stop_after, checkpoint):
    origins = np.arange(WEEK + PAST, VALIDATION - DAY + 1)
    inputs = windows(demand, origins)
    targets = weekly_change(demand, origins[:, None] + np.arange(DAY))
    steps = len(origins) // BATCH
    optimiser = pjd.optim.AdamW(lambda step: 1e-3 * (1 + np.cos(np.pi * step / (epochs * steps))))
    params = model.init(np.random.default_rng(0), inputs)
    run = {"params": params, "state": optimiser.init(params), "epoch": 0, "epochs": epochs}
    if checkpoint.exists():
        run = pjd.nn.load(checkpoint, like=run)
        if run["epochs"] != epochs:
            raise SystemExit(
                f"{checkpoint} is of a run of {run['epochs']} epochs: delete it first."
            )
        print(f"Resuming after epoch {run['epoch']}")

    step, params, state = training_step(model, optimiser), run["params"], run["state"]
    with tqdm(total=epochs * steps, initial=run["epoch"] * steps, unit="step") as bar:
        for epoch in range(run["epoch"], min(epochs, stop_after or epochs)):
            order = np.random.default_rng(epoch).permutation(len(origins))
            for rows in order[: steps * BATCH].reshape(steps, BATCH):
                batch = {name: array[rows] for name, array in inputs.items()}
                params, state, loss = step(params, state, batch, targets[rows])
                bar.update()
            median = forecast(model, params, demand, VALIDATION, HELD_OUT)[:, 1]
            error = percentage_error(demand[VALIDATION:HELD_OUT], median)
            bar.set_postfix_str(f"loss {loss:.3f}, validation MAPE {error:.2f}%")
            pjd.nn.save(checkpoint, run | {"params": params, "state": state, "epoch": epoch + 1})
    return params


def report(model, params, demand, picture):
    actual = demand[HELD_OUT:]
    low, median, high = forecast(model, params, demand, HELD_OUT, len(demand)).T
    seasons = {"yesterday": DAY, "last week": WEEK, "two weeks ago": 2 * WEEK}
    rivals = {name: demand[HELD_OUT - lag : -lag] for name, lag in seasons.items()}
    print("MAPE on the two held-out weeks")
    for name, predicted in (rivals | {"forecaster": median}).items():
        print(f"  {name:14}{percentage_error(actual, predicted):6.2f}%")
    print(f"The 10% to 90% band holds {np.mean((low <= actual) & (actual <= high)):.0%} of them.")

    figure, days = Figure((12, 6), layout="constrained"), np.arange(len(actual)) / DAY
    above, below = figure.subplots(2, sharex=True)
    above.fill_between(days, low, high, alpha=0.3, label="10% to 90%")
    above.plot(days, median, label="forecaster")
    above.plot(days, actual, "k", linewidth=0.7, label="actual")
    above.set(ylabel="demand (MW)", title="Day-ahead forecasts of the held-out weeks")
    below.plot(days, 100 * (median / actual - 1), label="forecaster")
    below.plot(days, 100 * (rivals["last week"] / actual - 1), label="last week")
    below.axhline(0, color="k", linewidth=0.7)
    below.set(xlabel="day", ylabel="error (%)")
    for axes in (above, below):
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(picture)
    print(f"Wrote {picture}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--stop-after", type=int, help="stop at this epoch, to resume later")
    parser.add_argument("--output", type=Path, default="build/forecast", help="folder to write to")
    options = parser.parse_args(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    model, demand = Forecaster(DAY), load_taylor().astype(float)
    checkpoint = options.output / "checkpoint.safetensors"
    params = train(model, demand, options.epochs, options.stop_after, checkpoint)
    if options.stop_after is None or options.stop_after >= options.epochs:
        report(model, params, demand, options.output / "forecast.png")


if __name__ == "__main__":
    main()
