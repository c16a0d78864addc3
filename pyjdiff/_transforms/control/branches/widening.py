"""The numbers that a join has widened, such as an `int` beside a `float`, and what is made of them.

The two kinds compute alike. They differ where Python asks for the class, and in what an array that
is made of them does to the values that are written into it.
"""

from collections.abc import Callable

from pyjdiff._ir.program import Statement

#: Of integers, they give integers.
_KEEP_KIND = frozenset(
    """
    absolute add broadcast_to concatenate cumulative_sum floor_divide gather identity matmul maximum
    minimum multiply negative permute power reduce_max reduce_min reduce_sum remainder reshape sign
    slice stop_gradient subtract tuple where
    """.split()
)
#: In place of the number of an event: a value that was always wide, and one that may not be.
_WIDE, _ANY = -1, 1 << 62
#: In its place too, for what a compiled loop has widened.
BY_LOOP = _ANY - 1


class Widened:
    def __init__(self) -> None:
        #: By the id of a node, the first event whose join has widened it, or one of the above.
        self._events: dict[int, int] = {}

    def note(self, id_: int, event: int) -> None:
        self._events[id_] = event

    def event_of(self, id_: int, statement_at: Callable[[int], Statement]) -> int | None:
        """That of the first join without which this node might be of a lesser kind."""
        if not self._events:
            return None
        events, pending = self._events, [id_]
        while pending:
            op, args, params, *_ = statement_at(pending[-1])
            args = args[1:] if op == "where" else args
            if pending[-1] in events:
                pending.pop()
            elif op not in _KEEP_KIND:
                is_whole = op == "literal" and params[1].real % 1 == 0
                events[pending.pop()] = _ANY if is_whole or op == "cast" else _WIDE
            elif unknown := [arg for arg in args if arg not in events]:
                pending += unknown
            else:
                events[pending.pop()] = min((events[arg] for arg in args), default=_ANY)
        return None if events[id_] in (_WIDE, _ANY) else events[id_]
