"""Which statements of a trace each layer recorded, for its picture."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from pyjdiff._ir.picture.graph import LAYER_RECORDERS, LayerSpan
from pyjdiff._trace.tracer import Tracer
from pyjdiff.nn._calls import LayerCall, Observer, setting


class _Spans(Observer):
    def entry(self, call: LayerCall) -> LayerSpan | None:
        if call.statements is None:
            return None
        ids = frozenset(array._node.id for array in call.parameters if type(array) is Tracer)
        size = sum(math.prod(np.shape(array)) for array in call.parameters)
        return LayerSpan(call.title, call.statements, ids, size)


@contextlib.contextmanager
def _recording(spans: list[LayerSpan]) -> Iterator[None]:
    with setting("observer", observer := _Spans()):
        yield
    spans += filter(None, observer.entries)


LAYER_RECORDERS.append(_recording)
