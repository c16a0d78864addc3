"""
The Julia side of pyjdiff: the IR, the differentiation rules, the passes, the CPU executor, and the
front end for Julia functions, which starts at [`grad`](@ref).
`docs/architecture.md` describes how they fit together.
"""
module PyJDiff

export @diffrule, @nodiff, ZeroTangent, check_grads, grad, hessian, jacobian, jit, jvp, pyfunction, trace, vjp

# Each module imports only those above it, and names what it takes from them.
include("ir/IR.jl")
include("math/Math.jl")
include("primitives/Primitives.jl")
include("passes/Passes.jl")
include("transforms/Transforms.jl")
include("control/Control.jl")
include("nests/Nests.jl")
include("nn/NN.jl")
include("cpu/CPU.jl")
include("frontend/Frontend.jl")
include("crossing/Crossing.jl")
include("solvers/Solvers.jl")
include("bridge.jl")

using .IR: DEBUG_STATE, ProgramError
using .Primitives: ZeroTangent
using .Frontend: @diffrule, @nodiff, check_grads, grad, hessian, jacobian, jit, jvp, trace, vjp
using .Crossing: PythonError, publish_entry_points, pyfunction
using .Bridge: park

# A user's rule calls a primitive as `PyJDiff.name`.
for (; name, func) in values(IR.PRIMITIVES)
    nameof(func) === name && Base.moduleroot(parentmodule(func)) === PyJDiff && @eval using .$(nameof(parentmodule(func))): $name
end

include("precompile/Precompile.jl")

end
