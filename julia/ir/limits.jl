# Bounds on what is read and recorded; `docs/reference/runtime.md` states them. Inside Python, a stack overflow
# would end the process.

"How deeply a value that crosses to Python may nest. `pyjdiff/_base/limits.py` has the same."
const MAX_TREE_DEPTH = 200

"The same within Julia, where the fields of every object are looked into."
const MAX_OBJECT_DEPTH = 2000

"How many statements one trace may record. `pyjdiff/_base/limits.py` has the same."
const MAX_TRACE_LENGTH = Ref(5_000_000)

"Each level of a tree takes two of JSON, and each nested program four."
const MAX_JSON_DEPTH = 1000

"No machine can address a larger array, and sums of sizes below it do not overflow."
const MAX_ARRAY_BYTES = 2.0^47

@noinline refuse_depth(limit::Int) = throw(ArgumentError(
    "A value is nested more than $limit levels deep, or contains itself. Flatten it into a vector or a dictionary."))

"Axes of length 0 count as 1, since strides multiply the others all the same."
check_addressable(dtype::DataType, shape::Vector{Int}, limit::Float64=MAX_ARRAY_BYTES) =
    prod(size -> Float64(max(size, 1)), shape; init=1.0) * Core.sizeof(dtype) < limit || throw(OutOfMemoryError())
