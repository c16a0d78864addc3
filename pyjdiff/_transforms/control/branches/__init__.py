"""Python's own branches on mapped values, as `cond` statements.

1. A hook before each branch asks whether the condition is mapped. If so, the function hands over
   its variables and its stack, and the rest of the call runs in a copy of its code that can start
   at any block (`_capture/branch_sites.py`, `_capture/resuming.py`).
2. Each side runs in a scope, which notes what the side changes and takes that back (`sides.py`).
3. Numbers and arrays that differ become outputs of the `cond`. Tuples and new containers are joined
   item by item, and dead variables are left out (`joining.py`).
4. Members that are at different blocks, as after `break`, wait there with a flag (`frames.py`).

A side that raises becomes a guard of the condition. A side that the sample would not take gets safe
values for its mapped operands where an operation could raise (`_numpy/stand_in_samples.py`).

If a join cannot be made in the frame, the body is called again for each side, with that one branch
decided, for at most 64 paths (`splitting.py`). That happens when:

- the sides leave unlike things, such as two strings, shapes or older objects;
- Python later needs the very value or its class, as for a list's index, `is` or `isinstance`;
- a joined array is written while an array that it may be is alive (`aliases.py`);
- there is no frame to resume, as in `sorted`, a library, a generator or an `except` clause;
- a side cannot be taken back, since it leaves a `with`, takes from an older iterator or writes into
  a plain array of integers;
- a caller may catch a side's error.
"""
