"""Who holds an object. The loop may change its form only if it knows them all."""

import sys
from collections.abc import Callable
from typing import Any


def _references(get: Callable[..., Any], *args: Any) -> int:
    return sys.getrefcount(get(*args))


_OF_COUNTING = _references(list)


def count_holders(get: Callable[..., Any], *args: Any) -> int:
    """The references to `get(*args)`. It is fetched here, since an argument would be one more."""
    return _references(get, *args) - _OF_COUNTING
