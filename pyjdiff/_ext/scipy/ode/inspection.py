"""Looking along the chords of a derivative's steps for edges, kinks and jumps of the slope."""

from typing import Any, NamedTuple

import numpy as np

from pyjdiff._transforms.solvers.jumps import Jump, Slope


class Findings(NamedTuple):
    #: Those that move.
    jumps: list[Jump]
    #: Whether there is any kink or jump at all.
    is_broken: bool


class Inspector:
    """`sizes` are those of the leading states in the value's solve, which has this `span`."""

    def __init__(self, slope: Slope, sizes: Any, span: float) -> None:
        self._slope, self._size, self._span = slope, slope.system.size, span
        self._sizes = np.zeros(self._size)
        self._sizes[: len(sizes)] = sizes

    def inspect(
        self, points: Any, is_coarse: Any, is_explicit: bool, depth: int, will_cut: bool
    ) -> Findings:
        """Mark as coarse the steps between the `points` that must be taken again in parts.

        They have been cut `depth` times. If the first such step `will_cut` the rest off, those are
        not inspected to the end.
        """
        self._sizes = np.maximum(self._sizes, np.max(abs(points[:, 1:]), axis=0))
        least = self._sizes / abs(self._span)
        survey, moving = self._slope.survey(points[:-1], points[1:], least, will_cut)
        is_coarse[[segment for segment, _, _ in survey.features]] = True
        rough = np.array([found[0] for found in (*survey.kinks, *survey.breaks)], int)
        if self._slope.traits.may_kink:  # between two of them, a derivative may have a pulse
            is_coarse |= np.bincount(rough, minlength=len(is_coarse)) > 1
        if is_explicit:
            if will_cut and is_coarse.any():  # it is cut anyway, but sliding must not be for ever
                points = points[: int(np.argmax(is_coarse)) + 1 + (depth > 1)]
            is_coarse[self._bounces(points, least, depth, will_cut)] = True
        return Findings(moving, len(rough) > 0)

    def _bounces(self, points: Any, least: Any, depth: int, will_cut: bool) -> list[int]:
        """The steps whose stages cross an edge and come back, as where the solution slides.

        Their chords do not show it. But they are far from the slopes at their ends, which do.
        """
        slopes, spans = self._slope.at_each(points), np.diff(points, axis=0)
        first, last = spans[:, :1] * slopes[:-1], spans[:, :1] * slopes[1:]
        defects = abs(spans[:, 1:] - (first + last) / 2)
        allowed = np.maximum(abs(first), abs(last)) / 4 + 1e-12 * abs(points[1:, 1:])
        if not len(odd := np.flatnonzero(np.any(defects > allowed, axis=1))):
            return []
        ahead = points[odd] + np.column_stack([spans[odd, 0], first[odd]])
        survey, moving = self._slope.survey(points[odd], ahead, least, will_cut)
        if moving and depth > 1:  # shorter steps have not ended it, so this will refuse
            moving[0].saltation(np.ones(self._size, bool), self._span)
        return [odd[cell[0]] for cell in survey.features] + [odd[jump.segment] for jump in moving]
