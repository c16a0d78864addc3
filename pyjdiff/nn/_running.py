"""One call of a layer: checking its arrays, handing them to its sub-layers, and collecting updates.

A `layer` here is a `Layer`, whose methods call this module.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._base.trees import flatten, map_leaves
from pyjdiff._base.warnings import warn
from pyjdiff._capture.callees import intercept, with_hooks
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import Tracer, lift
from pyjdiff._transforms.devices import call_plainly
from pyjdiff._transforms.eval_shape import abstract, eval_shape
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff.nn._calls import STATE, LayerCall, inside, setting
from pyjdiff.nn._context import Context
from pyjdiff.nn._inputs import Array, Arrays, as_arrays, as_operand, describe, sample


class Part(NamedTuple):
    """A layer of a model."""

    #: What the keys of its arrays start with.
    prefix: str
    layer: Any
    #: The description of its input.
    x: Any


@dataclass
class Survey:
    """A run of a model on made-up arrays, to find its layers and the input of each."""

    has_values: bool
    parts: dict[str, Part] = field(default_factory=dict)
    #: By prefix, what the caller passed as the layer, and its parameters.
    _made: dict[str, tuple[Any, Arrays]] = field(default_factory=dict)

    def parameters(self, prefix: str, step: Any, layer: Any, x: Any) -> Arrays:
        if prefix not in self._made:
            self.parts[prefix] = Part(prefix, layer, x := describe(x))
            if self.has_values:
                params = layer._drawn(np.random.default_rng(0), x)
            else:
                tape = CURRENT.tape
                assert tape is not None
                params = map_leaves(lambda p: abstract(tape, p), layer._described(x))
            self._made[prefix] = step, params
        first, params = self._made[prefix]
        if first is not step and (params or layer._initial_buffers(x)):
            layer._fail(
                f"has the name of another layer, {self.parts[prefix].layer!r}.",
                "Give each its own name. To share parameters, call one object twice.",
            )
        return params


def parts_of(layer: Any, x: Any, options: dict[str, Any]) -> list[Part]:
    """`layer` and all its sub-layers, in the order of their first calls."""
    if layer._is_built_in and not layer._holds_layers:
        return [Part("", layer, describe(x))]
    with setting("observer", None):
        return list(survey(layer, x, options).parts.values())


def survey(layer: Any, x: Any, options: dict[str, Any]) -> Survey:
    def run(x: Any) -> None:
        Run(layer, True, np.random.default_rng(0), found)(layer, {}, x, {}, options)

    found = Survey(has_values=False)
    try:
        eval_shape(run, describe(x))
    except DifferentiationError:  # it branches on values, so it needs some
        if CURRENT.tape is not None:
            raise
        found = Survey(has_values=True)
        if STATE.observer is not None:
            STATE.observer.entries.clear()
        with np.errstate(all="ignore"):
            call_plainly(run, map_leaves(_copied, sample(x)))
    return found


def _copied(x: Any) -> Any:
    return x.copy() if type(x) is np.ndarray else x


@dataclass
class Run:
    layer: Any
    training: bool
    rng: np.random.Generator | None
    survey: Survey | None = None
    prefix: str = ""
    #: The names of the sub-layers that have been called, and of those that were skipped.
    called: dict[str, None] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)
    #: The parameters that the layer was given, with those of its sub-layers.
    params: Arrays = field(default_factory=dict)

    def __call__(
        self, step: Any, params: Any, x: Any, buffers: Any, options: dict[str, Any]
    ) -> tuple[Any, Arrays]:
        """The output, and the buffers that have changed or were not given."""
        layer, tape, observer = self.layer, CURRENT.tape, STATE.observer
        start = len(tape.statements) if tape else 0
        position = len(observer.entries) if observer else 0
        params, buffers = self._mapping(params, "parameters"), self._mapping(buffers, "buffers")
        is_leaf = layer._is_built_in and not layer._holds_layers
        x = x if layer._is_built_in else as_arrays(x)
        if self.survey is not None:
            params = self.survey.parameters(self.prefix, step, layer, x)
        own, own_buffers = layer._checked(params, x), self._own_buffers(params, x, buffers)
        self.params = own if is_leaf else {**params, **own}
        originals = copies = own_buffers
        if not layer._is_built_in:  # the user's `forward` may write into any buffer that it sees
            originals = {name: as_operand(b) for name, b in buffers.items()} | own_buffers
            copies = {name: b.copy() for name, b in originals.items()}
        states = {name: _state_of(copy) for name, copy in copies.items()}
        # A survey may have one sample, which is too few for BatchNorm to train on.
        training = self.training and not (is_leaf and self.survey is not None)
        given = {**buffers, **copies}
        context = Context(self.params, dict(given), training, self.rng, self._call, self._skip)
        y = layer._method("forward")(context, x, **options)
        if is_leaf:
            self._check_options(params, own)
        else:
            self._check_used(params, "parameters", {*own, *own_buffers})
            self._check_used(buffers, "buffers", set(own_buffers))
        if observer is not None:
            span = None if self.called else range(start, len(tape.statements) if tape else 0)
            learned = flatten([params[name] for name in own])[0]
            shown = y[0] if is_leaf and options.get("return_state") else y
            observer.note(LayerCall(STATE.place, layer, learned, x, shown, span), position)
        if not training or self.survey is not None:
            return y, {}
        updates: Arrays = {}
        # What a body that is only traced, such as a side of `cond`, has left there is refused.
        left = context.buffers if layer._is_built_in else _arrays_in(context)[1]
        self._check_used(left, "updated buffers", {*own_buffers, *buffers})
        for name, new in left.items():
            if name not in originals:
                updates |= {} if new is buffers.get(name) else {name: new}
            elif new is not given[name] or _has_changed(new, states[name], originals[name]):
                updates[name] = self._updated(name, originals[name], new)
            elif name not in buffers:
                updates[name] = own_buffers[name]
        return y, updates

    def _call(self, context: Context, name: Any, step: Any, x: Any, options: Any) -> Any:
        is_users = not self.layer._is_built_in
        if is_users:
            name, given, x, options = intercept(_read)(name, step, x, options)
            params, buffers = _arrays_in(context)
        else:
            given, params, buffers = step, context.params, context.buffers
        layer, prefix = self.layer._sublayer(name, given), f"{name}."
        self.called[name] = None
        run = Run(layer, self.training, self.rng, self.survey, self.prefix + prefix)
        with inside(name):
            y, updates = run(step, _under(prefix, params), x, _under(prefix, buffers), options)
        if self.survey is not None:
            self.params |= {prefix + key: array for key, array in run.params.items()}
        for key, array in updates.items():
            (_hooked(_store) if is_users else _store)(context, prefix + key, array)
        return y

    def _skip(self, name: str) -> None:
        self.skipped.add(name)

    def _mapping(self, arrays: Any, what: str) -> Mapping[str, Any]:
        if arrays is not None and not isinstance(arrays, Mapping):
            cause = f"was given a {type(arrays).__name__} as its {what}."
            way_out = "Pass the dict that init returned, the input, and then the buffers."
            self.layer._fail(cause, way_out, TypeError)
        return arrays or {}

    def _own_buffers(self, params: Any, x: Any, given: Any) -> Arrays:
        layer = self.layer
        own = layer._initial_buffers(x)
        if not own or self.survey is not None:
            return own
        if not given:  # PyTorch's state_dict has them among the parameters
            given = params if any(name in params for name in own) else None
        if given is None:
            if not self.training and not (CURRENT.tape and CURRENT.tape.mode.shapes_only):
                warn(
                    f"{layer._title()} is evaluated without its buffers, such as running "
                    "statistics, so it takes their initial values. Pass the buffers that train "
                    "or init_buffers returned."
                )
            return own
        for name, start in own.items():
            if name in given:
                own[name] = as_operand(given[name])
            elif name != "num_batches_tracked":  # which old files of PyTorch's lack
                cause = f"needs the buffer {name!r}, and was given {sorted(given)}."
                layer._fail(cause, "Pass the buffers that init_buffers or train returned.")
            way_out = "Make the buffers with init_buffers, on an input like this one."
            layer._check_shape(name, own[name], start.shape, x, way_out)
        return own

    def _updated(self, name: str, old: Array, new: Any) -> Array:
        new = as_operand(stop_gradient(new))
        if new.shape != old.shape or not np.can_cast(new.dtype, old.dtype, "same_kind"):
            self.layer._fail(
                f"has the buffer {name!r}, {old.dtype} of shape {old.shape}, and has updated it "
                f"to {new.dtype} of shape {new.shape}.",
                "Declare the buffer as what it will hold.",
            )
        return new.astype(old.dtype)

    def _check_options(self, params: Any, own: Arrays) -> None:
        for name in params:
            if name not in own and re.fullmatch(self.layer._parameter_names, str(name)):
                self.layer._fail(
                    f"has no parameter {name!r}, and was given one.",
                    "Give the layer the options that these parameters were made for.",
                )

    def _check_used(self, arrays: Any, what: str, own: set[str]) -> None:
        """Ignoring an array would quietly compute another model."""
        prefixes = tuple(f"{name}." for name in (*self.called, *self.skipped))
        for key in arrays:
            if key in own or str(key).startswith(prefixes):
                continue
            way_out = f"Pass the {what} that were made for this layer."
            if what.startswith("updated"):
                way_out = "Declare it in the layer's method `buffers`."
            elif "." in str(key) and not self.layer._is_built_in:
                way_out += " If forward leaves a sub-layer out on purpose, call context.skip(name)."
            if "." in str(key) or self.layer._is_built_in:
                cause = f"has no layer for {key!r} among its {what}; it called {list(self.called)}."
            else:
                cause = f"declares no {key!r}, which is among its {what}."
            self.layer._fail(cause, way_out)


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {k[len(prefix) :]: x for k, x in arrays.items() if str(k).startswith(prefix)}


def _state_of(array: Array) -> Any:
    array = lift(array)
    return array._node if type(array) is Tracer else None


def _has_changed(copy: Array, state: Any, original: Array) -> bool:
    """Whether the `copy` of `original` has been written into since it had that `state`."""
    if state is not None or type(lift(copy)) is Tracer:
        return _state_of(copy) is not state
    return bool(copy.tobytes() != original.tobytes())


# The user's `forward` may call a sub-layer inside a loop or a `scan`, which must see what that
# reads and writes. So these run with hooks, or are called as hooked code would call them.


def _hooked(f: Callable[..., Any]) -> Callable[..., Any]:
    return f if CURRENT.tape is None else with_hooks(f)


def _read(*values: Any) -> tuple[Any, ...]:
    return values


def _arrays_of(context: Context) -> tuple[Arrays, Arrays]:
    return context.params, context.buffers


def _arrays_in(context: Context) -> tuple[Arrays, Arrays]:
    """Its parameters and buffers, all of which count as read."""
    return intercept(_read)(*_hooked(_arrays_of)(context))


def _store(context: Context, key: str, array: Array) -> None:
    context.buffers[key] = array
