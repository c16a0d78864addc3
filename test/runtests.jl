# `Pkg.test()` looks for this file and no other.
include("../tests/julia/runtests.jl")
