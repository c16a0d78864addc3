from typing import Any

import numpy as np

from pyjdiff._numpy.dispatch import Function, _adopt, peek_all, run_plain


def rehearsed(f: Function, handler: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of `handler`, after NumPy's `f` has run on the plain values."""
    expected = run_plain(f, *peek_all(args), **peek_all(kwargs))
    with np.errstate(all="ignore"):  # NumPy has warned already
        return _adopt(handler(*args, **kwargs), expected)
