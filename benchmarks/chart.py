"""The benchmark's ratios as a picture."""

from matplotlib.figure import Figure


def draw_chart(ratios, scales, path):
    """`ratios` has, by name, the ratio at each of `scales`."""
    figure = Figure(figsize=(7.5, 1.2 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for scale, values, marker in zip(scales, zip(*ratios.values()), "osD<>"):
        axes.plot(values, list(ratios), marker, alpha=0.8, label=f"scale {scale:g}")
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="the peer's time / pyjdiff's (right of 1: pyjdiff is faster)")
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    if len(scales) > 1:
        figure.legend(loc="outside upper right", ncols=len(scales), frameon=False)
    figure.savefig(path, dpi=100)
