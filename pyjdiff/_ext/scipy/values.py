"""The values of the primitives that are SciPy's special functions.

SciPy is imported when one is first computed, since a saved program may hold them.
"""

import functools
import importlib
from typing import Any

from pyjdiff._base.extras import import_extra
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.special import SERVERS


def _special(name: str, *operands: Any) -> Any:
    function = getattr(import_extra("scipy.special", name, "nn"), name)
    return function(*operands).astype(operands[-1].dtype)


for _name in ("erf", "erfc", "gammaln", "polygamma"):
    PRIMITIVES[_name] = functools.partial(_special, _name)


@functools.cache
def _compiled() -> Any:
    """The module of that name, with its table filled."""
    import_extra("scipy.special", "A special function", "nn")
    importlib.import_module(f"{__package__}.special")
    return importlib.import_module(f"{__package__}.compiled")


PRIMITIVES["special"] = lambda *given: _compiled().evaluate(given[:-3], *given[-3:])
SERVERS.append(lambda question: _compiled().answer(question))
