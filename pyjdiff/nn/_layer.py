"""The base of all layers, and the wrappers that make layers of functions and of other objects.

The built-in layers are written as a user's are, but run without the bytecode hooks. So they pass
each operand through `as_operand` (which also stacks a list), draw with `intercept(rng.random)`,
and call the user's code through `intercept`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from pyjdiff._base.errors import explain, name_of
from pyjdiff._capture.callees import intercept, with_hooks
from pyjdiff._ir.program import Shape
from pyjdiff._trace.tape import CURRENT
from pyjdiff._transforms.devices import follows_devices
from pyjdiff._transforms.eval_shape import ShapeDtype
from pyjdiff._transforms.float16 import round_outputs, rounds_float16
from pyjdiff.nn import _calls
from pyjdiff.nn._context import Context
from pyjdiff.nn._devices import compiles_on_devices
from pyjdiff.nn._inputs import (
    Array,
    Arrays,
    as_operand,
    check_generator,
    describe,
    sample,
    shape_of,
    shapes_of,
)
from pyjdiff.nn._parameter import Parameter, completed, drawn
from pyjdiff.nn._running import Run, parts_of

Method = TypeVar("Method", bound=Callable[..., Any])


def entry_point(method: Method) -> Method:
    """For a method by which the user runs a layer, perhaps on device arrays."""
    return rounds_float16(round_outputs)(compiles_on_devices(method))


def _is_ours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("pyjdiff.nn.")


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name)


def _method_of(owner: Any, name: str) -> Any:
    """Looked up with hooks, so that `jit` notices when the user defines it anew."""
    return intercept((_attribute if CURRENT.tape is None else with_hooks(_attribute))(owner, name))


class Layer:
    """The base class of all layers: derive from it to write your own.

    Write `forward`, and `parameters` or `buffers` if the layer has any of its own. The class then
    has `init`, `init_buffers`, `train` and a call like any other layer, and works in `Sequential`,
    `summary` and checkpoints, and under every transform. An instance holds only options.

    >>> class Residual(nn.Layer):
    ...     def __init__(self, hidden):
    ...         self.hidden = hidden
    ...         self.inner = nn.Sequential([nn.Dense(hidden), nn.relu])
    ...     def parameters(self, x):
    ...         return {"gain": nn.Parameter(x.shape[-1:], 0.1)}
    ...     def forward(self, context, x):
    ...         h = context.call("inner", self.inner, x)
    ...         return x + context.params["gain"] * context.call("out", nn.Dense(x.shape[-1]), h)
    >>> net, x = nn.Sequential([nn.Dense(4), Residual(8)]), np.ones((5, 3))
    >>> params = net.init(np.random.default_rng(0), x)
    >>> [key for key in params if key.startswith("1.")]
    ['1.gain', '1.inner.0.weight', '1.inner.0.bias', '1.out.weight', '1.out.bias']
    >>> net(params, x).shape
    (5, 4)

    To find the sub-layers, `init`, `init_buffers` and `summary` run `forward` once, as for
    training, under `pjd.eval_shape`. If it branches on values, they run it on the values of `x`
    instead. A sub-layer that this run does not reach gets no parameters.
    """

    #: Whether a built-in `forward` calls sub-layers. The user's may always.
    _holds_layers = False
    #: Matches the parameters that this kind of built-in layer has under any options. One that
    #: this layer lacks is refused, since ignoring it would quietly compute another model.
    _parameter_names = "weight|bias"

    def parameters(self, x: Any) -> dict[str, Parameter]:
        """Write this to declare what the layer learns: a `Parameter` for each name.

        `x` has only the `shape`, `ndim` and `dtype` of the input. Leave out the sub-layers. This
        runs on every call, so draw random numbers only in the `init` function of a `Parameter`.
        """
        return {}

    def buffers(self, x: Any) -> Arrays:
        """Write this to declare arrays that are kept but not learned: the first value of each.

        `x` is as for `parameters`, and this too runs on every call.
        """
        return {}

    def forward(self, context: Context, x: Any) -> Any:
        """Write this to compute the output, in ordinary NumPy, from a `Context` and the input.

        The input and the output may be trees of arrays. Further arguments, such as a mask, are
        keywords, which `init`, `init_buffers`, `train` and a call all pass on.
        """
        way_out = "Write the method forward(self, context, x)."
        self._fail("has no forward.", way_out, NotImplementedError)

    @follows_devices
    def init(self, rng: np.random.Generator, x: Any, **options: Any) -> Arrays:
        """New parameters for inputs like `x`, in one flat dict with those of all sub-layers."""
        check_generator(f"{self!r}.init", rng)
        return self._collected(x, options, lambda layer, x: layer._drawn(rng, x))

    @follows_devices
    def init_buffers(self, x: Any, **options: Any) -> Arrays:
        """The buffers before any training, for inputs like `x`, in one flat dict."""
        return self._collected(x, options, lambda layer, x: layer._initial_buffers(x))

    @entry_point
    def __call__(
        self, params: Arrays, x: Any, buffers: Arrays | None = None, **options: Any
    ) -> Any:
        """The output when evaluating: no dropout, and running statistics as they are."""
        return Run(self, False, None)(self, params, x, buffers, options)[0]

    @entry_point
    def train(
        self,
        params: Arrays,
        x: Any,
        buffers: Arrays | None = None,
        rng: np.random.Generator | None = None,
        **options: Any,
    ) -> tuple[Any, Arrays]:
        """The output when training, with dropout drawn from `rng`, and the updated buffers."""
        y, updates = Run(self, True, rng)(self, params, x, buffers, options)
        return y, {**(buffers or {}), **updates}

    def __repr__(self) -> str:
        shown = []
        for name, option in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name, option.default)
            is_array = bool(getattr(value, "shape", ()))
            text = f"array of shape {value.shape}" if is_array else repr(value)
            if option.default is option.empty:
                shown += [] if value is option.empty else [text]
            elif text != repr(option.default) and (is_array or value != option.default):
                shown.append(f"{name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def _is_built_in(self) -> bool:
        return _is_ours(type(self).forward)

    def _method(self, name: str) -> Any:
        is_ours = _is_ours(getattr(type(self), name))
        return getattr(self, name) if is_ours else _method_of(self, name)

    def _collected(self, x: Any, options: Any, make: Callable[["Layer", Any], Arrays]) -> Arrays:
        found = {}
        for prefix, layer, description in parts_of(self, x, options):
            with _calls.setting("place", prefix[:-1]):
                for name, array in make(layer, description).items():
                    if prefix + name in found:
                        cause = f"has two arrays named {prefix + name!r}."
                        self._fail(cause, "Rename one of them, or its layer.")
                    found[prefix + name] = array
        return found

    def _declared(self, method: str, x: Any) -> dict[str, Any]:
        if getattr(type(self), method) is getattr(Layer, method):
            return {}
        return self._named(f"a method `{method}`", self._method(method)(describe(x)))

    def _named(self, source: str, found: Any) -> dict[str, Any]:
        if not isinstance(found, Mapping) or not all(type(name) is str for name in found):
            cause = f"has {source} that returned a {type(found).__name__}."
            self._fail(cause, "Return a dict whose keys are strings.", TypeError)
        return dict(found)

    def _parameters(self, x: Any) -> dict[str, Parameter]:
        found = self._declared("parameters", x)
        if _is_ours(type(self).parameters):
            return found
        return {k: completed(f"{k!r} of {self._title()}", p, x) for k, p in found.items()}

    def _initial_buffers(self, x: Any) -> Arrays:
        found = {name: as_operand(b).copy() for name, b in self._declared("buffers", x).items()}
        for name, buffer in found.items():
            if buffer.dtype.kind not in "biufc":
                cause = f"declares the buffer {name!r}, which is not an array of numbers."
                self._fail(cause, "Give each buffer its first value, in a flat dict.", TypeError)
        return found

    def _drawn(self, rng: np.random.Generator, x: Any) -> Arrays:
        declared = self._parameters(x).items()
        return {name: drawn(f"{name!r} of {self._title()}", p, rng) for name, p in declared}

    def _described(self, x: Any) -> dict[str, Any]:
        """What `_drawn` would give, with nothing drawn."""
        return {name: ShapeDtype(p.shape, p.dtype) for name, p in self._parameters(x).items()}

    def _checked(self, params: Any, x: Any) -> Arrays:
        """The layer's own parameters as operands, once their shapes are known to suit `x`."""
        if _is_ours(type(self).parameters):
            self._check_input(params, x)
        arrays = {}
        for name, parameter in self._parameters(x).items():
            arrays[name] = self._array(params, name)
            way_out = "Make the parameters with this layer's init, on an input like this one."
            self._check_shape(name, arrays[name], parameter.shape, x, way_out)
        return arrays

    def _check_shape(self, name: str, array: Array, shape: Shape, x: Any, way_out: str) -> None:
        if array.shape != shape:
            self._fail(
                f"needs {name!r} of shape {shape} for an input of shape {shapes_of(x)}, "
                f"and was given one of shape {array.shape}.",
                way_out,
            )

    def _check_input(self, params: Any, x: Any) -> None:
        """Where a built-in layer can say more of a misfit than that two shapes differ."""

    def _sublayer(self, name: Any, step: Any) -> "Layer":
        if type(name) is not str or not all(name.split(".")):
            self._fail(f"calls a layer named {name!r}.", "Pass a name, a layer and its input.")
        return as_layer(f"Layer {name} of this {type(self).__name__}", step)

    def _title(self) -> str:
        return f"{self!r} (layer {_calls.STATE.place})" if _calls.STATE.place else repr(self)

    def _fail(self, cause: str, way_out: str, kind: type[Exception] = ValueError) -> NoReturn:
        """Raise on the user's line. `cause` goes on from the layer's name, and has both shapes."""
        raise kind(explain(f"{self._title()} {cause}", way_out))

    def _array(self, params: Any, name: str) -> Array:
        if name not in params:
            cause = f"needs {name!r}, and was given {sorted(params) or 'no parameters'}."
            self._fail(cause, "Pass the dict that init returned for this layer.")
        return as_operand(params[name])

    def _check_width(
        self, params: Any, name: str, x: Any, axis: int = -1, weight_axis: int = -1, groups: int = 1
    ) -> None:
        """Fail unless `axis` of `x` is `groups` times `weight_axis` of the parameter `name`."""
        weight, shape = self._array(params, name).shape, shape_of(x)
        if not (-len(shape) <= axis < len(shape) and -len(weight) <= weight_axis < len(weight)):
            return  # `parameters` reports a wrong rank
        width, expected = shape[axis], weight[weight_axis] * groups
        if width != expected:
            hint = _calls.STATE.hint
            applies = hint is not None and hint[:2] == (width, expected)
            self._fail(
                f"has {name!r} of shape {weight}, for inputs of width {expected}, and was given "
                f"an input of shape {shape}, of width {width}.",
                (f"{hint.text} " if hint and applies else "")
                + "Make the parameters with init on an input like this one.",
            )

    def _hint_width(self, width: int, mistaken_for: int | None = None, why: str = "") -> None:
        """Say that this call's output has `width`, and why a later layer may expect another.

        If a later layer in this thread is sized for `mistaken_for` and given `width`, its message
        has this layer's name followed by `why`. The hint is not tied to the output array, so it
        survives slicing and activations. Without `mistaken_for`, a hint for `width` is withdrawn.
        """
        if mistaken_for is not None:
            _calls.STATE.hint = _calls.WidthHint(width, mistaken_for, f"{self._title()} {why}")
        elif _calls.STATE.hint is not None and _calls.STATE.hint.width == width:
            _calls.STATE.hint = None


class _Function(Layer):
    """A function of the input alone, in the place of a layer."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f

    def __repr__(self) -> str:
        return name_of(self.f).rpartition(".")[2]

    def forward(self, context: Context, x: Any, **options: Any) -> Any:
        return intercept(self.f)(x, **options)


class _Adapter(Layer):
    """Any object with a layer's `init` and call, and perhaps its `init_buffers` and `train`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __repr__(self) -> str:
        return type(self.model).__name__

    def buffers(self, x: Any) -> Arrays:
        has_any = hasattr(self.model, "init_buffers")
        return _method_of(self.model, "init_buffers")(sample(x)) if has_any else {}

    def forward(self, context: Context, x: Any, **options: Any) -> Any:
        params, buffers = context.params, context.buffers
        copies = {name: as_operand(buffer).copy() for name, buffer in buffers.items()}
        if not (context.training and hasattr(self.model, "train")):
            return intercept(self.model)(params, x, *([copies] if copies else []), **options)
        y, updated = _method_of(self.model, "train")(params, x, copies, context.rng, **options)
        buffers.update(updated or {})
        return y

    def _drawn(self, rng: np.random.Generator, x: Any) -> Arrays:
        return self._named("an init", _method_of(self.model, "init")(rng, sample(x)))

    def _described(self, x: Any) -> dict[str, Any]:
        return describe(self._drawn(np.random.default_rng(0), x))

    def _checked(self, params: Any, x: Any) -> Arrays:
        buffers = self._initial_buffers(x)
        return {name: array for name, array in params.items() if name not in buffers}


def as_layer(title: str, step: Any) -> Layer:
    if isinstance(step, type) or not callable(step):
        way_out = "Pass a layer, such as Dense(4), or a function."
        raise TypeError(explain(f"{title} is {step!r}.", way_out))
    if not isinstance(step, Layer):
        return _Adapter(step) if callable(getattr(step, "init", None)) else _Function(step)
    methods = {"init": "parameters", "init_buffers": "buffers", "train": "forward"}
    for name, instead in (methods | {"__call__": "forward"}).items():
        if not _is_ours(getattr(type(step), name)):
            cause = f"{title} has its own {name}, which is not what runs inside another layer."
            raise TypeError(explain(cause, f"Write the method `{instead}` in its place."))
    return step
