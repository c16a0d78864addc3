const TRACES = Int[]
rate = 2.0
const BUFFER, STEPS = zeros(2), Ref(0)
bent(x; power=2) = x[1] > 0 ? rate * sum(x .^ power) : sum(x)
buffered_loss(x) = (BUFFER .= 3 .* x; STEPS[] += 1; sum(abs2, BUFFER) * STEPS[])
clipped(x) = sum(v -> max(min(v, 0.0) - min(v, 0.0), 0.0) + v^2, x)
slope_of(x::Float64) = x^2
@diffrule slope_of(x) x 2x * dy

"`jit(f)`, which appends to `TRACES` when it is traced."
counted(f) = (empty!(TRACES); jit((args...; options...) -> (push!(TRACES, 1); f(args...; options...))))

@testset "jit gives what the function gives" begin
    slope = counted((x; options...) -> grad(v -> bent(v; options...), x))
    @test [slope([k, 1.0]) for k in (1.0, -1.0, 2.0, -2.0)] == [(4, ([4, 4],)), (0, ([1, 1],)), (10, ([8, 4],)), (-1, ([1, 1],))]
    @test length(TRACES) == 2
    @test slope([1.0]; power=3) == (2, ([6],)) && slope([1.0]; power=4) == (2, ([8],)) && slope(Float32[1])[2] isa Tuple{Vector{Float32}}
    @test_throws DomainError map(jit(sqrt), [1.0, -1.0])
    shaped = jit(p -> (Gain(2p.k), view(p.v, 1:1), Dict(:a => p.v .> 1), ["text"]))
    first, second = shaped((k=1.0, v=[1.0, 2.0])), shaped((k=2.0, v=[3.0, 0.0]))
    @test typeof(second) === typeof(first) && second == (Gain(4.0), [3.0], Dict(:a => [true, false]), ["text"])
    @test push!(second[4], "more") != shaped((k=2.0, v=[3.0, 0.0]))[4]
    @test derivative(x -> slope([x, 1.0])[2][1][1], 1.0) == 4
end

@testset "jit follows state, methods and rules" begin
    slope = counted(x -> derivative(bent, x)[1])
    @test [(global rate = k; slope([1.0])) for k in 1.0:6.0] == 2:2:12 && length(TRACES) == 2
    stateful = counted(x -> grad(buffered_loss, x))
    @test [stateful([k, 0.0])[2][1][1] for k in (1.0, 1.0, 1.0, 2.0)] == [18, 36, 54, 144] && length(TRACES) == 2
    @test BUFFER == [6, 0] && STEPS[] == 4
    double!, x = jit((a, b) -> (a .*= 2; sum(b))), [1.0]
    @test [double!(x, [1.0]), double!(x, [1.0]), double!(x, x)] == [1, 1, 8] && x == [8]
    ruled = jit(x -> derivative(slope_of, x) + derivative(bent, [x])[1])
    @test ruled(1.0) == ruled(1.0) == 14
    @eval @diffrule slope_of(x) x 5dy
    @test ruled(1.0) == 17
    @eval bent(x) = sum(x)
    @test ruled(1.0) == 6
    noisy = jit(x -> x * rand())
    @test @test_logs (:warn, r"draws random numbers") allunique([noisy(1.0) for _ in 1:10])
end

@testset "jit checks ties" begin
    for points in ((1.0, 0.0), (0.0, 1.0))
        slope = jit(x -> derivative(stable_sigmoid, x))
        @test [try slope(x) ≈ exp(x) / (1 + exp(x))^2 catch error; occursin("has a tie", error.message) end for x in points] == [true, true]
        @test_throws "has a tie" slope(0.0)
    end
    @test_throws "through this comparison" jit(x -> grad(bisected_root, x))(4.0)
    @test map(jit(w -> derivative(u -> iszero(u) ? zero(u) : 3u, w)), [1.0, 0.0, 0.0]) == [3, 3, 3]
    # These ties stay ties beside the point, so they cost no new trace.
    slope = counted(x -> derivative(clipped, x))
    @test slope([1.0, -2.0]) == [2, -4]
    traces = length(TRACES)
    @test slope([3.0, -1.0]) == [6, -2] && length(TRACES) == traces
end
