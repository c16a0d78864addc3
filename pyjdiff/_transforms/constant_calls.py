"""Calling a function so that its result is a constant, whatever its arguments hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from pyjdiff._base.errors import name_of
from pyjdiff._base.trees import flatten
from pyjdiff._capture.bypassing import is_differentiated_within, tracers_reached
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.places import attributes_of
from pyjdiff._capture.reach import is_users_own_class
from pyjdiff._capture.walking import walk
from pyjdiff._trace.tape import CURRENT, refuse
from pyjdiff._trace.tracer import Tracer, lift, node_of
from pyjdiff._transforms.control.custom_vjp import traced_or_black_box
from pyjdiff._transforms.control.side_results import inside_rule
from pyjdiff._transforms.gradients import stop_gradient

Function = Callable[..., Any]


def _holder_of(value: Any) -> Any:
    kind: Any = type(value)
    if kind is list or kind is dict:
        return value
    return attributes_of(value) if kind is SimpleNamespace or is_users_own_class(kind) else None


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return list(enumerate(holder) if type(holder) is list else holder.items())


def _statements_in(value: Any) -> set[int]:
    return {node_of(x).id for x in map(lift, tracers_reached([value])) if type(x) is Tracer}


@contextmanager
def _stopped_within(roots: list[Any], name: str) -> Iterator[None]:
    """Stop the gradients in place for a while, since a method may need its very object."""
    pending: list[Any] = [roots]
    swaps, copies = list[tuple[Any, Any, Any, Any]](), list[tuple[Any, set[int]]]()

    def stopped(value: Any) -> Any:
        if isinstance(value, tuple):
            items = list(map(stopped, value))
            is_same = all(new is old for new, old in zip(items, value))
            return value if is_same else tuple.__new__(type(value), items)
        if type(value) is not Tracer and (holder := _holder_of(value)) is not None:
            pending.append(holder)
            return value
        if (copy := stop_gradient(value)) is not value:
            copies.append((copy, _statements_in(copy)))
        return copy

    try:
        for holder in walk(pending):
            for key, old in _items(holder):
                if (new := stopped(old)) is not old:
                    holder[key] = new
                    swaps.append((holder, key, old, new))
        yield
    finally:
        for holder, key, old, new in swaps:
            is_there = key < len(holder) if type(holder) is list else key in holder
            if is_there and holder[key] is new:
                holder[key] = old
                continue
            for moved, item in _items(holder):  # as by `sort` or `insert`
                if item is new:
                    holder[moved] = old
    if any(not _statements_in(copy) <= before for copy, before in copies):
        refuse(
            f"{name} writes into a traced argument, of which stop_gradient has given it a copy.",
            "Replace it with a function of your own, that passes a copy and stores the outcome.",
        )


def _holds_tracers_in_objects(owner: Any, *arguments: Any) -> bool:
    objects = [owner, *(x for x in flatten(arguments)[0] if type(lift(x)) is not Tracer)]
    return any(True for _ in tracers_reached(objects))


def with_constant_result(f: Function) -> Function:
    """What `pjd.replace(f, pjd.stop_gradient)` calls in a trace."""

    def call(args: list[Any], kwargs: dict[str, Any]) -> Any:
        return intercept(f)(*args, **kwargs)

    def constant(*args: Any, **kwargs: Any) -> Any:
        tape, positional = CURRENT.tape, list(args)
        assert tape is not None
        roots = [getattr(f, "__self__", None), positional, kwargs]
        with _stopped_within(roots, name_of(f)):
            if tape.replayed and not _holds_tracers_in_objects(*roots):
                # A black box needs no new trace for new values.
                with inside_rule(tape):
                    result = traced_or_black_box(tape, call, (positional, kwargs))
            else:
                result = call(positional, kwargs)
        result = stop_gradient(result)
        if is_differentiated_within(result):
            refuse(
                f"{name_of(f)} returns an object whose gradient stop_gradient cannot reach.",
                "Replace it with a function of your own, that stops the gradient of each part.",
            )
        return result

    call.__qualname__ = name_of(f)
    return constant
