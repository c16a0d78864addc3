function worst_ulps(f, exact, points::Vector{T}) where {T}
    return maximum(x -> abs(f(x) - exact(big(x))) / eps(T(exact(big(x)))), points)
end

@testset "vectorised functions in $T" for T in (Float32, Float64)
    small = T.(exp.(range(log(nextfloat(zero(T))), 0, 3000)))
    moderate = T.(range(-20, 20, 9001))
    whole_range = T.(range(log(nextfloat(zero(T))), log(floatmax(T)) - 0.01, 3000))
    @test worst_ulps(PyJDiff.vector_exp, exp, [whole_range; moderate]) <= 2
    @test worst_ulps(PyJDiff.vector_expm1, expm1, [whole_range; moderate; small; -small]) <= 2
    @test worst_ulps(PyJDiff.vector_log, log, [exp.(whole_range); abs.(moderate) .+ T(0.01)]) <= 2
    @test worst_ulps(PyJDiff.vector_log1p, log1p, [small; -small[1:end-1]; exp.(moderate)]) <= 2
    @test worst_ulps(PyJDiff.vector_tanh, tanh, [moderate; moderate ./ 20; small]) <= 2
    turns = T.(big(π) / 2 .* [1:2000; 9000:10_000; 10 .^ (4:7)])
    for (op, exact) in (:sin => sin, :cos => cos)
        @test worst_ulps(PyJDiff.PRIMITIVES[op].scalar, exact, [moderate; small; turns; nextfloat.(turns); exp.(moderate .+ 8)]) <= 2
    end
end
