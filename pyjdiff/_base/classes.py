"""Looking into classes without running their code."""

from typing import Any


def member_of(classes: tuple[type, ...], name: str) -> Any:
    """What the first of the `classes` that has `name` has for it, or None."""
    for base in classes:
        if name in (members := base.__dict__):
            return members[name]
    return None
