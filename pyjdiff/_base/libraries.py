"""What pyjdiff knows of other libraries, and the registry of their types.

Each folder of `pyjdiff/_ext` registers its library here. It does so by names, so that nothing is
imported that the user has not imported.
"""

import functools
from collections.abc import Callable
from typing import Any

#: Large packages that are called without hooks. Any other installed package may be the user's own.
CALLED_AS_IS = set(
    """
    numpy matplotlib sklearn narwhals statsmodels sympy numba tqdm IPython ipykernel _pytest pluggy
    """.split()
)
#: But the functions whose dotted names start so get hooks for a call that involves a gradient.
HOOKED_ON_DEMAND = set(
    """
    sklearn. statsmodels. numpy.ma. numpy.matrixlib.
    collections.abc. collections.ChainMap. collections.User contextlib.ExitStack.
    contextlib._BaseExitStack. dataclasses.replace dataclasses._replace functools._ numbers.
    """.split()
)
#: But not these, which stop at a tolerance: the derivative of their steps is not their result's.
CONVERGING: set[str] = set()
#: For these classes any traced value is enough, since all that their code calls has rules.
HOOKED_FOR_ANY_TRACER: set[type] = set()
#: Their functions have handlers.
WITH_HANDLERS = {"numpy"}
#: Their functions take tracers, in containers too.
TAKING_TRACERS = {"numpy", "math", "cmath"}
#: They compute on the arrays that they are given, and keep none of the user's in a module.
OF_ARRAYS = {"numpy", "numba", "_ctypes"}
#: Their arrays hold bare numbers, and are read as NumPy's.
READ_AS_ARRAYS: set[str] = set()
#: Their arrays are on a device, and a trace has copies in their place.
ON_DEVICES: set[str] = set()
#: Through these, a function gives other threads work or waits for them.
SYNCHRONISERS = set(
    "threading _thread queue _queue concurrent asyncio multiprocessing time".split()
)
#: Their results depend on their arguments alone, but for the names that are `IMPURE`.
PURE = set(
    """
    abc array bisect builtins cmath collections contextlib copy copyreg dataclasses datetime decimal
    enum fractions functools hashlib heapq itertools json math numbers operator pickle pprint re
    reprlib statistics string struct textwrap types typing unicodedata zlib
    ast configparser keyword token tokenize
    inspect narwhals numba numpy pyjdiff sklearn statsmodels sympy tqdm
    """.split()
)
#: A name counts in any package, unless it has its package before it.
IMPURE = set(
    """
    __import__ breakpoint dir eval exec input locals now today utcnow open load loadtxt genfromtxt
    fromfile fromregex memmap read readline readlines readinto getcontext geterr get_printoptions
    inspect.currentframe inspect.stack inspect.trace inspect.getouterframes inspect.getmembers
    inspect.getmembers_static inspect.getattr_static inspect.getclosurevars
    """.split()
)


def register_package(package: str, *traits: set[str]) -> None:
    """Each of the `traits` is one of the sets above."""
    for trait in traits:
        trait.add(package)


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


class LibraryType:
    """How to treat the instances of a library's class. As it is, it stands for any other class."""

    is_on_device = False
    #: See `LabelledType`.
    is_labelled = False
    #: Whether an instance can be neither changed nor pickled, and so is known by its identity.
    is_immutable = False
    #: Whether its arithmetic is that of its bare numbers, though it has methods of its own.
    is_bare = False
    #: Whether one that has no hash may be a static argument, which is known by its pickle.
    is_hashed_by_contents = False

    def memory(self, value: Any) -> Any:
        """An ndarray over the memory that `value` gives access to, or None."""

    def as_data(self, value: Any) -> tuple[Any, Callable[[Any], Any]] | None:
        """As an argument of `jit`: an ndarray of its numbers, and what makes its stand-in.

        That takes a tracer of the array. It is part of the signature, and so must have a hash.
        """
        return None

    def methods(self, cls: type) -> dict[str, Callable[..., Any]]:
        """What the user's code calls in place of the methods of `cls`."""
        return {}

    def given(self, container: Any, value: Any, key: Any = None) -> Any:
        """What to index `container` with, or to store in its item or attribute `key`."""
        return value

    def opened(self, value: Any) -> tuple[type, Any, list[Any]] | None:
        """As a result of a compiled function: its class, its `Recipe`, and the arrays for that."""
        return None


_ANY_OTHER = LibraryType()
_TYPES: dict[str, LibraryType] = {}


def register_type(name: str, entry: LibraryType) -> None:
    """For `package.Class` and its subclasses, or for all the classes of a `package`."""
    _TYPES[name] = entry
    _look_up.cache_clear()


@functools.lru_cache(maxsize=4096)
def _look_up(cls: Any) -> LibraryType:
    names = [f"{package_of(base)}.{base.__name__}" for base in cls.__mro__]
    found = filter(None, map(_TYPES.get, (*names, *map(package_of, cls.__mro__))))
    entry = next(found, _ANY_OTHER)
    # A subclass may have arithmetic that a copy on the host would not.
    return _ANY_OTHER if entry.is_on_device and names[0] not in _TYPES else entry


#: The entry for a class.
library_type: Callable[[Any], LibraryType] = _look_up
