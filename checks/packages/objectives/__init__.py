"""A module for each package, named after its distribution. Its docstring is the package's field.

An objective is written as the package's users would write it, and knows nothing of pyjdiff.
"""


def at(*points):
    """Marks a function of one vector as an objective, to be tried at these points."""

    def mark(objective):
        objective.points = points
        return objective

    return mark
