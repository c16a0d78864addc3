"""
The Julia side of pyjdiff: the IR, the differentiation rules, the passes, the CPU executor, and the
front end for Julia functions, which starts at [`grad`](@ref).
`docs/architecture.md` describes how they fit together.
"""
module PyJDiff

using LinearAlgebra: BLAS, LAPACK

export @diffrule, @nodiff, ZeroTangent, check_grads, grad, hessian, jacobian, jvp, pyfunction, trace, vjp

include("ir/source.jl")
include("errors.jl")
include("limits.jl")
include("interrupts.jl")
include("ir/types.jl")
include("ir/program.jl")
include("ir/primitives.jl")
include("ir/builder.jl")
include("ir/broadcasting.jl")
include("ir/printing.jl")
include("ir/json.jl")
include("ir/serialisation.jl")

include("math/vectorised.jl")
include("math/numpy_semantics.jl")
include("math/vectors.jl")
include("math/special.jl")
include("math/complex.jl")
include("math/fourier.jl")

include("rules/tangents.jl")
include("rules/macros.jl")
include("rules/structure.jl")
include("rules/elementwise.jl")
include("rules/special.jl")
include("rules/complex.jl")
include("rules/shapes.jl")
include("rules/indexing.jl")
include("rules/reductions.jl")
include("rules/products.jl")
include("rules/linalg.jl")
include("rules/spectra.jl")

include("passes/simplify.jl")
include("passes/index_checks.jl")
include("passes/optimise.jl")
include("control/subprograms.jl")
include("passes/settle.jl")
include("transforms/reverse.jl")
include("transforms/batch.jl")
include("transforms/linearity.jl")

include("control/scan.jl")
include("control/cond.jl")
include("control/while_loop.jl")
include("control/checkpoint.jl")
include("control/custom_vjp.jl")
include("control/opaque.jl")

include("solvers/vectors.jl")
include("solvers/host.jl")
include("solvers/implicit.jl")
include("solvers/ode.jl")

include("rules/convolution.jl")
include("rules/ctc.jl")
include("nn/cells.jl")
include("nn/recurrence.jl")
include("nn/references.jl")

include("cpu/memory.jl")
include("cpu/routines.jl")
include("cpu/matmul.jl")
include("cpu/call_tables.jl")
include("cpu/blocks.jl")
include("cpu/scalar_machine.jl")
include("cpu/lowering.jl")
include("cpu/layouts.jl")
include("cpu/lower_primitives.jl")
include("cpu/lower_products.jl")
include("cpu/lower_scalars.jl")
include("cpu/small_factors.jl")
include("cpu/linalg.jl")
include("cpu/fourier.jl")
include("cpu/fusion.jl")
include("cpu/transfers.jl")
include("cpu/kernels.jl")
include("cpu/code_generation.jl")
include("cpu/object_code.jl")
include("cpu/kernel_cache.jl")
include("cpu/tiling.jl")
include("cpu/packed_products.jl")
include("cpu/vector_products.jl")
include("cpu/loops.jl")
include("cpu/arena.jl")
include("cpu/workspace.jl")
include("cpu/placement.jl")
include("cpu/workers.jl")
include("cpu/parallel.jl")
include("cpu/plan.jl")
include("cpu/triangular.jl")
include("cpu/control.jl")
include("cpu/regions.jl")
include("cpu/recomputation.jl")
include("cpu/chunks.jl")
include("cpu/contraction.jl")
include("cpu/convolution.jl")
include("cpu/ctc.jl")
include("cpu/recurrence.jl")
include("cpu/opaque.jl")

include("frontend/Frontend.jl")
using .Frontend: check_grads, grad, hessian, jacobian, jvp, trace, vjp

include("crossing/Crossing.jl")
using .Crossing: PythonError, pyfunction

include("bridge.jl")
include("precompile_control.jl")
include("precompile_recurrent.jl")
include("precompile_vision.jl")
include("precompile_solvers.jl")
include("precompile.jl")

end
