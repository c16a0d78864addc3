"""One call of a function or a method of pandas, with its arguments by name."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from pyjdiff._ext.pandas.tables import frozen, run
from pyjdiff._numpy.plain import refuse_function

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

    def on(self, table: Any) -> "Call":
        return replace(self, args=(table, *self.args[1:]))

    def with_frozen_options(self, *data: str) -> "Call":
        """All but the table and the `data` say what to do, so they are needed plain."""
        return self.mapped(
            lambda name, x: x if name == "self" or name in data else frozen(x, self.what)
        )

    def run(self) -> Any:
        return run(self.f, *self.args, **self.kwargs)

    def refuse(self) -> NoReturn:
        refuse_function(f"{self.what}, in this form,")


def method_call(table: Any, name: str, /, *args: Any, **kwargs: Any) -> Call:
    def f(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, name)(*args, **kwargs)

    cls = table.__class__
    parameters = ["self", *parameters_of(getattr(cls, name))[1:]]
    return Call(f"{cls.__name__}.{name}", f, parameters, (table, *args), kwargs)


def is_across(axis: Any) -> bool:
    return axis in (1, "columns")
