"""
The Julia front end: it interprets ordinary functions on plain values, and records the IR beside them.
It is a module of its own because here `reshape`, `det` and the like are Julia's, while in the rules
they are the primitives, which count from 0 and are row-major. `docs/internals/julia.md` describes it.
"""
module Frontend

# Most code here handles values of any type. Compiling it for each, or guessing at their methods, would only be slow.
Base.Experimental.@max_methods 1
@nospecialize

using Base.Broadcast: Broadcasted, DefaultArrayStyle
using Base.ScopedValues: ScopedValue, @with
using LinearAlgebra: Adjoint, BLAS, ColumnNorm, Diagonal, Hermitian, LAPACK, LinearAlgebra, LowerTriangular, Symmetric, Transpose,
    UnitLowerTriangular, UnitUpperTriangular, UpperTriangular, cholesky, det, dot, eigen, eigvals, logabsdet, mul!, norm, pinv, qr,
    rank, svd, svdvals
using Random: Random, AbstractRNG, Xoshiro, randperm

import ..PyJDiff, ..IR, ..Primitives, ..Passes, ..Transforms, ..Control, ..Nests, ..CPU
using ..IR: ArrayType, Builder, Code, ComplexFloat, Float, IRType, Inexact, Ints, NO_SOURCE, Program, ProgramError, Source, Statement,
    Traced, TupleType, ZERO, dtype_of, emit, new_inputs, rank_of, shape_of
using ..Primitives: ZeroTangent, stop_gradient

include("lowered.jl")
include("tape.jl")
include("values.jl")
include("loops/stage.jl")
include("sources.jl")
include("refusals.jl")
include("executables.jl")

include("state/summaries.jl")
include("state/reachability.jl")
include("state/snapshots.jl")

include("interpreter/heap.jl")
include("interpreter/storage.jl")
include("interpreter/arrays.jl")
include("interpreter/escapes.jl")
include("interpreter/targets.jl")
include("interpreter/calls.jl")
include("interpreter/forms.jl")
include("interpreter/intrinsics.jl")
include("interpreter/builtins.jl")
include("interpreter/foreign.jl")
include("interpreter/frames.jl")

include("loops/emitting.jl")
include("loops/memory.jl")
include("loops/merging.jl")
include("loops/paths.jl")
include("loops/loops.jl")
include("loops/linking.jl")
include("loops/capture.jl")
include("loops/lifting.jl")

include("trees.jl")
include("wrappers.jl")
include("tangents.jl")

include("library/numbers.jl")
include("library/runtime.jl")
include("library/indexing.jl")
include("library/broadcasting.jl")
include("library/reductions.jl")
include("library/products.jl")
include("library/blas.jl")
include("library/models.jl")
include("library/systems.jl")
include("library/factorisations.jl")
include("library/orthogonal.jl")
include("library/spectra.jl")
include("library/matrix_functions.jl")
include("library/sparse.jl")

include("recording.jl")
include("opaque_calls.jl")
include("user_rules.jl")
include("rule_macros.jl")
include("tie_counts.jl")
include("ties.jl")
include("gradients.jl")
include("jacobians.jl")
include("check_grads.jl")
include("trace.jl")
include("jit.jl")
include("jit_tracing.jl")
include("transforms.jl")
include("precompile.jl")

end
