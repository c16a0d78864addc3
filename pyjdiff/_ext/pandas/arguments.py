"""One call of a function or a method of pandas, with its arguments by name."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from pyjdiff._capture.functions import hooked
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.pandas.tables import THIS_FORM, frozen, run, tracers_of
from pyjdiff._numpy.handlers import NoRule
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.tracer import node_of

Function = Callable[..., Any]

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@functools.lru_cache(maxsize=1024)
def parameters_of(f: Any) -> list[str]:
    """Those that can be given by position."""
    try:
        parameters = inspect.signature(f).parameters
    except (TypeError, ValueError):
        return []
    return [name for name, parameter in parameters.items() if parameter.kind in _BY_POSITION]


@dataclass(frozen=True)
class Call:
    """For a method, the first of `args` is the table, and `f` looks the method up on that."""

    #: As an error names it, such as "Series.shift".
    what: str
    f: Function
    parameters: list[str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return self.what.rpartition(".")[2]

    @property
    def table(self) -> Any:
        return self.args[0]

    @property
    def options(self) -> dict[str, Any]:
        return dict(zip(self.parameters, self.args)) | self.kwargs

    def get(self, name: str, default: Any = None) -> Any:
        return self.options.get(name, default)

    def mapped(self, change: Callable[[str, Any], Any]) -> "Call":
        """With `change(name, value)` for each argument. Those beyond the parameters are "*"."""
        names = [*self.parameters, *"*" * len(self.args)]
        args = tuple(map(change, names, self.args))
        return replace(self, args=args, kwargs={k: change(k, x) for k, x in self.kwargs.items()})

    def with_options(self, /, **options: Any) -> "Call":
        call = self.mapped(lambda name, value: options.get(name, value))
        new = {name: value for name, value in options.items() if name not in self.options}
        return replace(call, kwargs=call.kwargs | new)

    def without_option(self, name: str) -> "Call":
        """For one whose default is False."""
        call = self.mapped(lambda key, value: False if key == name else value)
        return replace(call, kwargs={key: x for key, x in call.kwargs.items() if key != name})

    def on(self, table: Any) -> "Call":
        return replace(self, args=(table, *self.args[1:]))

    def with_frozen_options(self, *data: str) -> "Call":
        """All but the table and the `data` say what to do, so they are needed plain."""
        return self.mapped(
            lambda name, x: x if name == "self" or name in data else hooked(frozen(x, self.what))
        )

    def run(self) -> Any:
        return run(self.f, *self.args, **self.kwargs)

    def decline(self) -> NoReturn:
        raise NoRule(THIS_FORM)

    def without_rule(self, reason: str = "") -> Any:
        """pandas' own result, provided that this loses no gradient."""
        if any(node_of(x).is_differentiated for x in tracers_of((self.args, self.kwargs))):
            refuse_function(self.what + reason)
        return call_watched(self.mapped(lambda _, x: hooked(frozen(x, self.what))).run)

    def by(self, rule: Callable[["Call"], Any]) -> Any:
        try:
            return rule(self)
        except NoRule as error:
            reason = f" with {error}"
        return self.without_rule(reason)


def method_call(table: Any, name: str, /, *args: Any, **kwargs: Any) -> Call:
    def f(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, name)(*args, **kwargs)

    cls = table.__class__
    parameters = ["self", *parameters_of(getattr(cls, name))[1:]]
    return Call(f"{cls.__name__}.{name}", f, parameters, (table, *args), kwargs)


def is_across(axis: Any) -> bool:
    return axis in (1, "columns")
