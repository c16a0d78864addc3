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

level, kept = 1.0, 0.0
const SHARED, TALLY, WORK, CELL, HISTORY = [1.0, 2.0], Ref(0), [0.0], Ref(1.0), Float64[]
leveled(x) = x * level
@diffrule leveled(x) x level * dy
worked(x) = (WORK[1] = 2x; x)
@diffrule worked(x) x dy
weighed(x; by) = x * by[1]
@diffrule weighed(x; by) x dy * by[1]
positives(x) = isnan(x[1]) ? error("unfit") : x[x.>0]
@nodiff positives(x)

"What the `calls` give and leave, each of which takes `f`."
function history(@nospecialize(f), calls::Vector{Any})
    global level = 1.0
    SHARED .= [1, 2]
    TALLY[], WORK[1], CELL[] = 0, 2, 1
    return [deepcopy(Any[try call(f) catch error; typeof(error) end, level, SHARED, TALLY[], WORK, CELL[]]) for call in calls]
end
is_faithful(@nospecialize(f), @nospecialize(calls...)) = history(jit(f), Any[calls...]) == history(f, Any[calls...])
with(@nospecialize(args...)) = f -> f(args...)
at_level(@nospecialize(value)) = f -> (global level = value; f(2.0))

@testset "jit leaves the state that the function leaves" begin
    @test is_faithful(x -> x * sum(level), map(at_level, (1.0, 2.0, 3.0, [4.0, 5.0], fill(6.0), 7))...)
    @test is_faithful(x -> TALLY[] += x > 0, map(with, (1.0, -1.0, 1.0, 1.0))...)
    fresh = f -> f([5.0, 6.0])
    @test is_faithful(x -> (SHARED .*= 2; sum(x)), with(SHARED), fresh, fresh, fresh, with(SHARED))
    @test is_faithful(x -> (x .*= 2; sum(SHARED)), with(reshape(SHARED, 2, 1)), f -> f(ones(2, 1)), with(reshape(SHARED, 2, 1)))
    @test is_faithful(r -> (CELL[] += 1; r[]), with(CELL), with(Ref(1.0)), with(Ref(1.0)), with(Ref(1.0)), with(CELL))
    @test is_faithful(x -> (x[1] -= 1; sqrt(x[1])), fill(with(SHARED), 3)...)
    # A function with a rule reads and writes the state in Julia.
    @test is_faithful(x -> (global level *= 2; y = leveled(x); global level /= 2; y), with(1.0), with(2.0))
    @test is_faithful(x -> worked(x) + WORK[1], with(1.0), with(2.0), with(3.0), with(3.0), with(4.0))
    @test is_faithful(x -> length(positives(x)), with([1.0, 2.0]), with([1.0, -2.0]), with([NaN, 2.0]))
    @test is_faithful(x -> (by = [1.0]; y = weighed(x; by); by[1] = 2; y + weighed(x; by)), with(1.0), with(2.0))
    @test is_faithful(
        (x, at) -> grad(v -> v[1]^2 + 3v[2] + parent(v)[3], view(x, at)), with([1.0, 2, 3], [1, 1]), with([1.0, 2, 3], [1, 2]), with([1.0, 2, 4], [1, 2]))
    @test grad(x -> (global kept = x; push!(HISTORY, x); CELL[] += 1; abs(x)), 0.0) == (0, (0,)) && (kept, HISTORY, CELL[]) == (0, [0], 2)
end
