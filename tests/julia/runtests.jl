# Statistics ships with Julia, but Pkg would look for it in a registry if it were a dependency.
"@stdlib" in LOAD_PATH || push!(LOAD_PATH, "@stdlib")

ENV["PYJDIFF_VERIFY"] = "1"

using LinearAlgebra
using PyJDiff
using PyJDiff: CPU, Control, IR, Math, Passes, Primitives
using Random
using Statistics
using Test

@testset "PyJDiff" begin
    include("modules.jl")
    include("programs.jl")
    include("math.jl")
    include("ir.jl")
    include("passes.jl")
    include("rules.jl")
    include("executor.jl")
    include("checks.jl")
    include("functions.jl")
    include("transforms.jl")
    include("user_rules.jl")
    include("dispatch.jl")
    include("plain_julia.jl")
    include("linear_algebra.jl")
    include("loops.jl")
    include("ties.jl")
    include("jit.jl")
    include("docs.jl")
end
