"""Compiling the user's own loops as `nest` statements (`docs/internals/ir.md#nests`).

Before each step, a loop asks its head whether to try (`heads.py`). If the loop is long, the head
compiles the rest from the frame's variables and iterator, runs that, and hands back new variables
and the exit that was taken. If a run comes to a failing `check`, the steps before it are run as a
shorter nest, and Python takes that step.

- `decoding`, `control` and `merging` turn jumps into nested branches and loops.
- `values`, `world` and `aliases` say what a variable holds, and what was there before the loop.
- `instructions`, `operators`, `objects`, `lists`, `cursors`, `calls`, `builtin_calls` and `draws`
  give Python's meaning of each operation.
- `iterators`, `numbered` and `combinatorics` find the rest of a real iterator.
- `populations` and `agents` hold many objects of one class as a column for each attribute.
- `templates` and `inlining` trace a library's function once and write its program into the loop, so
  a new handler works in loops too.
- `ways` and `nests` write in the traces of another language's function, with their loops.
- `arrays`, `indexing`, `masks`, `products` and `numpy_calls` turn arrays into loops over elements.
- `emitter` and `linking` write the code, and give each array its place.
- `capture`, `running`, `exporting` and `tables` run it, and give the frame its new values.
- `changes`, `population_changes`, `storing`, `holders` and `copies` update the outside objects.

A list that grows is an array for each field of its items. Afterwards it is a `LazyList`, which
`np.array` takes whole.
"""

from pyjdiff._loops import heads

__all__ = ["heads"]  # importing it installs the hook
