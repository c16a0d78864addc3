"""What the branches that a run has taken say of later ones."""

import math

import numpy as np

from pyjdiff._ir.declarations import having
from pyjdiff._trace.tape import Node, Tape

_ORDERS = having(compares="order")


class Facts:
    """The outcome of each condition, and the range that comparisons with constants leave a number.

    So a schedule such as `any(start <= t < start + 1 for start in doses)` takes few runs.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._outcomes: dict[int, bool] = {}
        self._known: dict[int, tuple[float, float]] = {}
        #: The numbers for which a comparison has held. Any other may be NaN, for which none does.
        self._ordered: set[int] = set()

    def _sides(self, condition: Node) -> tuple[int, dict[bool, tuple[float, float]]] | None:
        """The number that is compared, and what is left of its range after each outcome."""
        op, args = self._tape.statements[condition.id][:2]
        operands = [self._tape.statements[i] for i in args]
        constants = [i for i, statement in enumerate(operands) if statement.op == "literal"]
        if op not in _ORDERS or len(constants) != 1:
            return None
        is_below = constants[0] == 1
        (dtype, bound), number = operands[constants[0]].params, args[not is_below]
        if dtype != np.float64:
            return None
        if is_below == (op == "less"):
            bound = math.nextafter(bound, -math.inf)
        low, high = self._known.get(number, (-math.inf, math.inf))
        below, above = (low, min(high, bound)), (max(low, math.nextafter(bound, math.inf)), high)
        return number, {is_below: below, not is_below: above}

    def implied(self, condition: Node) -> bool | None:
        if not self._outcomes or condition.id in self._outcomes:
            return self._outcomes.get(condition.id)
        if (found := self._sides(condition)) is None:
            return None
        number, sides = found
        outcome = next((not outcome for outcome, (low, high) in sides.items() if low > high), None)
        return None if outcome and number not in self._ordered else outcome

    def learn(self, condition: Node, outcome: bool) -> None:
        self._outcomes[condition.id] = outcome
        if found := self._sides(condition):
            self._known[found[0]] = found[1][outcome]
            if outcome:
                self._ordered.add(found[0])
