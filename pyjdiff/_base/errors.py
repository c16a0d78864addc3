"""pyjdiff's exceptions, and the form of its messages."""

from pyjdiff._base.advice import advice_for
from pyjdiff._base.libraries import WITH_HANDLERS
from pyjdiff._base.source import describe, source_in, user_source


class DifferentiationError(Exception):
    """Raised for code that cannot be differentiated correctly.

    The message gives the cause, your line and a way out. If the cause is inside a package, it gives
    that package's line and function too. See `docs/guides/errors.md`.

    >>> from scipy.special import mathieu_a
    >>> pjd.grad(lambda q: mathieu_a(1, q))(0.5)
    Traceback (most recent call last):
    pyjdiff.DifferentiationError: mathieu_a has no differentiation rule...

    Catching it inside the traced function does not help, since the transform raises it again. The
    one exception is the error of a solver that did not converge, which you may catch to return a
    penalty.
    """

    __module__ = "pyjdiff"

    def __init__(self, *args: object) -> None:
        # Here, so that it follows every way out, wherever the message was put together.
        if len(args) == 1 and isinstance(text := args[0], str):
            advice = "" if isinstance(self, GuardFailed) else advice_for(source_in(text))
            args = (text if advice in text else text + advice,)
        super().__init__(*args)


class GuardFailed(DifferentiationError):
    """A program was run on values that take another path than the one that was traced."""


class TiedBranch(GuardFailed):
    """Python has branched on a tie, and only running the function again can show the other side."""


class UndefinedGradient(DifferentiationError):
    """A gradient does not exist at the values of a run. Julia can say why, and others cannot."""


def explain(cause: str, way_out: str) -> str:
    """An error message: what is wrong, the user's line, and what to do about it."""
    return f"{cause}\n{describe(user_source())}\n{way_out}"


def name_of(function: object) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    module = getattr(function, "__module__", None) or ""
    if name is None:
        return type(function).__name__
    is_qualified = module.partition(".")[0] in WITH_HANDLERS
    return f"{module.split('._')[0]}.{name}" if is_qualified else name


def own_name(function: object) -> str:
    """Its `__name__`, which an object that answers to any attribute may give as anything."""
    name = getattr(function, "__name__", "")
    return name if type(name) is str else ""


def check_callable(f: object, transform: str) -> None:
    if not callable(f):
        cause = f"{transform} takes a function, not a {type(f).__name__}."
        raise TypeError(explain(cause, f"Pass the function itself, as in {transform}(f)."))
