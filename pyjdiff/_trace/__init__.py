"""Recording what a function does to its arrays.

A tracer holds a real array, and NumPy runs on it before anything is recorded. Under `jit`, each
decision that Python takes from a traced value adds a guard.

Nested transforms share one tape. `grad` opens a region of it, extracts that as a program whose
extra inputs are the values that it read from outside, and records one `pullback` statement. `vmap`
does the same with `batch`. Without `jit`, constants are inputs too, so that the loaded program can
be found by its structure, and large matrix products that NumPy has computed are passed to it.

A constant is copied at its use, and compared with that copy bit for bit at a later use
(`constants.py`). A differentiated or mapped argument is a copy too (`aliases.py`). A write through
a view becomes a pure update of its base, and other views read the base again when next used
(`views.py`).

An escape through `__array__` or `__float__` raises if the value carries a gradient. The tape
remembers each refusal, because NumPy and users catch and replace exceptions.
"""
