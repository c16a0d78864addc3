"""Optimisers over trees of parameters, with PyTorch's options and arithmetic."""

from pyjdiff._optimisers import SGD, Adam, AdamW, clip_by_global_norm

__all__ = ["SGD", "Adam", "AdamW", "clip_by_global_norm"]
