"""Train a small plate_reader.py on licence plates that are drawn here, new ones at every step.

Run it again after an interruption, and it resumes from the last checkpoint.
"""

import argparse
import functools
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from plate_reader import plate_reader, training_step
from tqdm import tqdm

import pyjdiff as pjd

#: Class 0 is the blank. As on real plates, there is no I or O.
ALPHABET = "-0123456789ABCDEFGHJKLMNPQRSTUVWXYZ"
HEIGHT, WIDTH, LONGEST = 32, 128, 8
BLOCKS = ((8, (2, 2)), (24, (2, 2)), (48, (2, 2)), (96, (2, 1)))
BATCH = 16
#: These come with matplotlib.
FONTS = ("DejaVuSansMono.ttf", "DejaVuSansMono-Bold.ttf", "DejaVuSans.ttf", "DejaVuSerif-Bold.ttf")


@functools.cache
def glyph(font, character):
    face = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", font), 24)
    image = Image.new("L", (round(face.getlength(character)) + 2, 28))
    ImageDraw.Draw(image).text((1, 0), character, 255, face)
    return np.asarray(image)


def render(rng, text):
    """The text, stretched, slanted and moved at random, in uneven light and with noise."""
    font = FONTS[rng.integers(len(FONTS))]
    ink = np.hstack([glyph(font, character) for character in text])
    width = min(ink.shape[1] * rng.uniform(0.8, 1.1), WIDTH - 8)
    across, down = ink.shape[1] / width, rng.uniform(0.85, 1.15)
    slant, tilt = rng.uniform(-0.2, 0.2), rng.uniform(-0.04, 0.04)
    centre = WIDTH / 2 + (WIDTH - 8 - width) * rng.uniform(-0.5, 0.5), rng.uniform(14, 18)
    matrix = np.array([[across, slant], [tilt, down]])
    affine = np.column_stack([matrix, np.array(ink.shape[::-1]) / 2 - matrix @ centre])
    warped = Image.fromarray(ink).transform(
        (WIDTH, HEIGHT), Image.Transform.AFFINE, affine.ravel(), Image.Resampling.BILINEAR
    )
    paper = np.linspace(*rng.uniform(0.5, 1, 2), WIDTH)
    image = paper * (1 - rng.uniform(0.6, 1) / 255 * np.asarray(warped))
    return image + rng.uniform(0, 0.1) * rng.standard_normal(image.shape, np.float32)


def spell(label):
    return "".join(ALPHABET[symbol] for symbol in label)


def plates(rng, count, avoid=()):
    """Texts that are not among `avoid`, and their images, padded labels and lengths."""
    texts, labels = [], np.zeros((count, LONGEST), np.int64)
    while len(texts) < count:
        label = rng.integers(1, len(ALPHABET), rng.integers(LONGEST // 2, LONGEST + 1))
        if spell(label) not in avoid:
            labels[len(texts), : len(label)] = label
            texts.append(spell(label))
    images = np.array([render(rng, text) for text in texts], np.float32)[:, None]
    return texts, images, labels, np.count_nonzero(labels, axis=1)


def read(net, run, images, decode=pjd.nn.ctc_greedy_decode):
    parts = np.split(images, range(4 * BATCH, len(images), 4 * BATCH))
    logits = np.concatenate([net(run["params"], part, run["buffers"]) for part in parts], axis=1)
    return list(map(spell, decode(logits)))


def forgetful(params):
    """`params` with the LSTM's forget gates nearly shut, and no feedback yet.

    Each step then starts by reading what is in front of it. From the usual start, CTC takes several
    times as many updates to find out where the characters are.
    """
    for name, array in params.items():
        if "bias_hh" in name:
            array.reshape(4, -1)[1] -= 3
        array *= 0 if "weight_hh" in name else 3 if "weight_ih" in name else 1
    return params


def train(net, held_out, steps, every, stop_after, checkpoint):
    def rate(step):  # up for the first tenth, then down to zero
        return 6e-3 * np.minimum(10 * (step + 1) / steps, (1 - step / steps) / 0.9)

    optimiser = pjd.optim.AdamW(rate, betas=(0.9, 0.98))
    images = np.zeros((BATCH, 1, HEIGHT, WIDTH), np.float32)
    params = forgetful(net.init(np.random.default_rng(0), images))
    run = {"params": params, "buffers": net.init_buffers(images), "state": optimiser.init(params)}
    run["losses"] = np.zeros(steps)
    if checkpoint.exists():
        if (planned := len(pjd.nn.load(checkpoint)["losses"])) != steps:
            raise SystemExit(f"{checkpoint} is of a run of {planned} steps: delete it first.")
        run = pjd.nn.load(checkpoint, like=run)
        print(f"Resuming after step {run['state']['step']}")

    step, done = training_step(net, optimiser), int(run["state"]["step"])
    stop = min(steps, stop_after or steps)
    with tqdm(total=steps, initial=done, unit="step") as bar:
        for i in range(done, stop):
            _, *batch = plates(np.random.default_rng([1, i]), BATCH, avoid=held_out)
            run["params"], run["buffers"], run["state"], run["losses"][i] = step(
                run["params"], run["buffers"], run["state"], *batch
            )
            bar.set_postfix_str(f"loss {run['losses'][i]:.3f}", refresh=False)
            bar.update()
            if (i + 1) % every == 0 or i + 1 == stop:
                pjd.nn.save(checkpoint, run)
    return run


def report(net, run, texts, images, picture):
    greedy, beam = read(net, run, images), read(net, run, images, pjd.nn.ctc_beam_decode)
    right = np.array(greedy) == texts
    print(f"Exactly right, of {len(texts)} held-out plates")
    print(f"  greedy {np.mean(right):.1%}\n  beam   {np.mean(np.array(beam) == texts):.1%}")

    figure = Figure((12, 5), layout="constrained")
    left, gallery = figure.subfigures(1, 2, width_ratios=(2, 3))
    curve = left.subplots()
    curve.semilogy(run["losses"], linewidth=0.7)
    curve.set(xlabel="step", ylabel="CTC loss", title="Training")
    gallery.suptitle(f"Held-out plates as read: {np.mean(right):.1%} right; mistakes in red")
    mistakes = np.flatnonzero(~right)[:3].tolist()
    shown = [i for i in range(len(texts)) if i not in mistakes][: 15 - len(mistakes)] + mistakes
    for axes, i in zip(gallery.subplots(5, 3).flat, shown):
        axes.imshow(images[i, 0], cmap="gray", vmin=0, vmax=1)
        title = greedy[i] if right[i] else f"{greedy[i]} for {texts[i]}"
        axes.set_title(title, color="black" if right[i] else "red", family="monospace", size=10)
        axes.set_axis_off()
    figure.savefig(picture)
    print(f"Wrote {picture}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--every", type=int, default=200, help="steps between checkpoints")
    parser.add_argument("--stop-after", type=int, help="stop at this step, to resume later")
    parser.add_argument("--held-out", type=int, default=1000, help="plates to test on")
    parser.add_argument("--output", type=Path, default="build/plates", help="folder to write to")
    options = parser.parse_args(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    net = plate_reader(BLOCKS, hidden=48, classes=len(ALPHABET))
    texts, images, *_ = plates(np.random.default_rng(0), options.held_out)
    checkpoint = options.output / "checkpoint.safetensors"
    run = train(net, set(texts), options.steps, options.every, options.stop_after, checkpoint)
    if run["state"]["step"] == options.steps:
        report(net, run, texts, images, options.output / "plates.png")


if __name__ == "__main__":
    main()
