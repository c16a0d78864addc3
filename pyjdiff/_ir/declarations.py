"""What Julia declares of each primitive: its traits, its parameters and its type rule.

They are read from `primitives.json`, which `docs/internals/extending.md` says how to write again.
`julia/ir/traits.jl` defines the traits. The export adds two: `expands` if the first pass replaces
the primitive, and `transient` if no optimised program holds it.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

EXPORT = json.loads(Path(__file__).with_name("primitives.json").read_bytes())
DECLARATIONS: dict[str, dict[str, Any]] = EXPORT["primitives"]

#: For each primitive, the position of each of its parameters by name.
PARAMS = {op: {name: i for i, name in enumerate(d["params"])} for op, d in DECLARATIONS.items()}

#: For each elementwise primitive but `cast`, the dtype of its result by that of its operands.
RESULT_DTYPES = {
    op: {np.dtype(given): np.dtype(result) for given, result in declared["dtypes"].items()}
    for op, declared in DECLARATIONS.items()
    if "dtypes" in declared
}


def values_of(trait: str) -> dict[str, Any]:
    """The primitives that have `trait`, each with its value."""
    found = {op: d["traits"][trait] for op, d in DECLARATIONS.items() if trait in d["traits"]}
    if not found:
        raise KeyError(f"no primitive has the trait {trait}")
    return found


def having(*traits: str, **values: Any) -> frozenset[str]:
    """The primitives that have any one of `traits`, or one of these `values` of a trait."""
    found = [op for trait in traits for op in values_of(trait)]
    found += [op for trait in values for op, x in values_of(trait).items() if x == values[trait]]
    return frozenset(found)
