"""Capturing the user's own loops as `nest` statements. `docs/nests.md` describes how."""

from pyjdiff._loops import heads

__all__ = ["heads"]  # importing it installs the hook
