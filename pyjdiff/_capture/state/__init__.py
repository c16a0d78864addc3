"""The Python state that a traced function reads and writes; `journal.py` is the way in.

The tape has a journal under `jit`, and in the function of a loop, a branch, `vmap`, a solver, a
custom rule or a call from Julia. Whatever goes to code without hooks is exposed: all that it can
reach counts as read, and is compared as a whole (`exposure.py`). `calls.py` says how deeply each
callee reads, and `purity.py` which libraries depend on nothing else.

The scope of `jit` writes its reads out as one function of checks, which also fetches the outside
arrays. The traced code gets tracers for those, and for numbers that have changed between traces. If
such a tracer is about to reach a library, the trace starts again with that array plain and
compared. Stores become outputs, and are made after each run (`effects.py`). At anything that the
scope cannot follow, it undoes the stores so far, and the function runs uncompiled.

The scope of a body only watches (`bodies.py`). A body that has changed what it read is traced
again. If it then changes nothing and computes the same, it has filled a cache; otherwise it is
refused. The other places that it wrote are stale, and reading one is refused.

A body, the forward function of a `custom_vjp` and a call from Julia are sealed: a write into an
outside array is refused before it is made. In a trial the refusal waits until the scope ends, since
a black box may use an outside array as a workspace.
"""
