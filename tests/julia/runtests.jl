using LinearAlgebra
using PyJDiff
using Random
using Statistics
using Test

@testset "PyJDiff" begin
    include("programs.jl")
    include("math.jl")
    include("ir.jl")
    include("rules.jl")
    include("executor.jl")
    include("checks.jl")
    include("functions.jl")
    include("transforms.jl")
    include("user_rules.jl")
    include("docs.jl")
end
