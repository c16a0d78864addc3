# Julia as it is written: concrete types, mutation, containers, exceptions and the rest of Base.

struct Gain
    k::Float64
end
struct Couple{T}
    a::T
    b::T
end
mutable struct Link
    weight::Float64
    next::Union{Nothing,Link}
end
struct Found <: Exception
    value::Float64
end

doubled(x::VecOrMat) = 2 .* x
cube(v::Float64) = v^3
chain_total(link) = link === nothing ? 0.0 : link.weight + 2chain_total(link.next)
const SCRATCH = zeros(3)
scratch_total() = (total = 0.0; for v in SCRATCH; total += v^2; end; total)
const LEVEL = Base.ScopedValues.ScopedValue(0.0)
level_squared() = sum(LEVEL[]^2 for _ in 1:1)

function containers(x)
    out, list, table, box = zeros(2), Float64[], Dict{Symbol,Float64}(), Ref(0.0)
    out[1] = x[1]^2
    pushfirst!(append!(push!(list, x[2]), 2x), x[3])
    insert!(deleteat!(list, 3), 2, pop!(list) * popfirst!(list))
    table[:a] = x[1]
    table[:b] = get(table, :a, 0.0) * get!(table, :c, x[2])
    box[] += table[:b] + sum(values(merge(+, table, table)))
    return [out; list; box[]; deepcopy((table, out))[2][1]; Gain(x[1]).k^2; Couple(x[1], 0.0).a; sum(doubled(x)); cube(x[2])]
end

function control(x)
    caught = try
        x[1] > 0 && throw(Found(x[1] * x[2]))
    catch found
        found isa Found ? found.value : rethrow()
    finally
        x[3] *= 2
    end
    SCRATCH .= x
    squares = zeros(3)
    Threads.@threads for i in 1:3
        squares[i] = x[i]^2
    end
    return [caught, x[3], scratch_total(), chain_total(Link(x[1], Link(x[2], nothing))), sum(squares), length("$(round(x[1]; digits=1))"),
            Base.ScopedValues.with(level_squared, LEVEL => x[2]), @fastmath(exp(x[1]) * x[2]^3), invoke(abs2, Tuple{Number}, x[1])]
end

function boxes_and_bytes(x)
    list, table, pairs = Any[x[1], "text", x[2]], Dict{Symbol,Any}(:a => x[1], :b => x[3]), reinterpret(ComplexF64, [x; x])
    pairs[2] *= pop!(list) * pop!(delete!(table, :a), :b)
    return [parent(pairs); sum(abs2, reinterpret(reshape, Float64, [(x[1], x[2]), (x[3], popfirst!(list))]))]
end

@testset "concrete types, containers and control flow" begin
    x = sample(3)
    @test check_grads(containers, x; order=2) && vjp(containers, x)[1] ≈ containers(x)
    @test check_grads(control, x) && vjp(control, x)[1] ≈ control(copy(x))
    @test agrees(boxes_and_bytes, Any[x])
    @test_throws "converted to an integer" grad(v -> 1.0 * sum(Vector{Int}(v)), [1.0])
    @test_throws "reach of `eval`" grad(v -> (SCRATCH .= v; eval(:(sum(SCRATCH)))), 1.0)
    calls = Threads.Atomic{Int}(0)
    @test map(jit(v -> v + Threads.atomic_add!(calls, 1)), ones(3)) == 1:3
    @test grad(g -> g.k^2, Gain(3.0))[2] == ((k=6.0,),)
    @test check_grads(g -> g[1]^2, Couple(1.0f0, 2.0f0) |> c -> Float32[c.a])
    ring = Link(1.0, nothing)
    ring.next = Link(2.0, ring)
    @test derivative(link -> link.next.next.weight * link.next.weight, ring) == (weight=2.0, next=(weight=1.0, next=nothing))
    gain = Link(1.0, nothing)
    @test_throws "shares its memory" grad((a, b) -> (a.weight = 0.0; b.weight), gain, gain)
    @test derivative(x -> chain_total(foldl((next, _) -> Link(x, next), 1:20; init=nothing)), 1.0) == 2^20 - 1
end

@testset "functions of Base that work on bits" begin
    x = sample(3)
    @agree (x,) begin
        [ldexp(x[1], 2), rem2pi(x[2] + 7, RoundNearest), real(sqrt(complex(x[1], 4.0))), flipsign(x[1], -x[2]), hypot(x...), sincos(x[3])...]
        [sort(x; rev=true); sort(x; by=cos); x[sortperm(x)]; x[sortperm(round.(x); rev=true)]; sort(x; lt=(>)); median(x); extrema(x)...; findmax(x)[1]; accumulate(*, x); diff(x); circshift(x, 1)]
        [tr(exp([x[1] 1.0; 0.0 0.0])), maximum(eigvals([x[1] 1.0; 1.0 x[2]]))]
    end
    @test check_grads(v -> [frexp(v[1])[1]; nextfloat(v[2]); collect(range(v[1], v[2]; length=4)); sum(v[1]:0.01v[2]:3)], x)
    @test map(jit(v -> collect(range(0.0, v; length=4))), [1.0, 3e-20])[2] ≈ (0:3) .* 1e-20
    @test derivative(r -> r[3], range(0.0, 2.0; length=5)).step.hi == 2
    @test derivative(v -> sum(sort(v) .* (1:3000)), collect(3000.0:-1:1)) == 3000:-1:1
end

function failing(x)
    return sqrt(-x)
end

@testset "an error has the user's line in its backtrace" begin
    frames = try grad(failing, 1.0) catch; stacktrace(catch_backtrace()) end
    @test any(frame -> frame.line == @__LINE__() - 5 && endswith(string(frame.file), "plain_julia.jl"), frames)
end
