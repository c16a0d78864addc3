using PyJDiff
using Test

@testset "PyJDiff" begin
    include("programs.jl")
    include("math.jl")
    include("ir.jl")
    include("rules.jl")
    include("executor.jl")
end
