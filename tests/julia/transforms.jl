const NO = ZeroTangent()

cell(w, state, x) = (tanh.(w.recurrent * state .+ x), w.readout * state)

@testset "unused parts of tuples" begin
    a, b = sample(10), sample(10)
    @test grad((x, y) -> sum((x, y)[1]), a, b) == (sum(a), (ones(10), NO))
    @test grad((x, y) -> sum((x, y)[end]), a, b)[2] == (NO, ones(10))
    @test grad((x, y, z) -> sum(sum, (x, y, z)[2:3]), a, b, a)[2] == (NO, ones(10), ones(10))
    @test grad((x, y, z) -> sum(sum, (x, y, z)[[3, 1, 3]]), a, b, a)[2] == (ones(10), NO, fill(2.0, 10))
    @test grad(t -> sum(t[2].inner[1]), (a, (inner=(b, a), other=1.0)))[2] == ((NO, (inner=(ones(10), NO), other=NO)),)
    @test grad((x, y) -> ((u, _) = (2x, exp.(y)); sum(+((u, x)...))), a, b)[2] == (fill(3.0, 10), NO)
    @test a .- 0.1 .* NO == a - 0.1 * NO == a
end

@testset "an unused output's cotangent allocates nothing" begin
    function pullback_bytes(outputs)
        w = (recurrent=[0.5 0.1; 0.2 0.3], readout=ones(outputs, 2))
        _, pullback = vjp((w, s) -> cell(w, cell(w, s, 1.0)[1], 2.0), w, [0.1, 0.2])
        dw, _ = pullback(([1.0, 1.0], NO))
        @test dw.readout === NO && dw.recurrent isa Matrix{Float64}
        executable = argmax(e -> e.last_used, values(PyJDiff.Frontend.EXECUTABLES.entries))
        return minimum(_ -> @allocated(pullback(([1.0, 1.0], NO))), 1:3), executable.plan.arena_bytes
    end
    small, large = pullback_bytes(1000), pullback_bytes(100_000)
    @test large == small
    @test large[1] < 100_000  # one such cotangent would take 800,000
end

struct Layer{W,B<:AbstractVector,F}
    weight::W
    bias::B
    activation::F
    width::Int
end
(layer::Layer)(x) = layer.activation.(layer.weight * x .+ layer.bias)

mutable struct Spring{T<:Real}
    stiffness::T
    rest::Vector{T}
end

@testset "structs, containers and dtypes" begin
    layer = Layer(Float32[1 2; 3 4], Float32[0, 1], abs2, 2)
    value, (dlayer, dx) = grad((l, x) -> sum(l(x)), layer, Float32[1, 0])
    @test dlayer.weight isa Matrix{Float32} && dx isa Vector{Float32} && value === 17.0f0
    @test dlayer == (weight=[2 0; 8 0], bias=[2, 8], activation=nothing, width=nothing)
    @test grad(x -> pi * x^2 / 3 + 1 // 2, 1.0f0) isa Tuple{Float32,Tuple{Float32}}
    @test grad(s -> s.stiffness * sum(s.rest), Spring(2.0, [1.0, 2.0]))[2] == ((stiffness=3.0, rest=[2.0, 2.0]),)
    @test grad(d -> d[:a][2][1]^2, Dict(:a => [[1.0], [3.0]]))[2] == (Dict(:a => [NO, [6.0]]),)
    @test vjp(k -> Spring(k, [k, 2k]), 1.0)[2]((rest=[1.0, 1.0],)) == (3.0,)
    @test grad(x -> x > 0 ? x : 0, -1.0) == (0, (NO,))
    @test grad(x -> x[]^2, fill(3.0))[2] == (fill(6.0),)
    @test grad(row -> row * [1.0, 2.0], [3.0, 4.0]') == (11, ([1 2],))
    @test grad(a -> sum(abs2, eigvals(a)), Symmetric([1.0 2; 0 3]))[2][1] ≈ [2 4; 4 6]
    @test vjp(a -> Diagonal(2a.diag), Diagonal([1.0, 2.0]))[1] isa Diagonal
    @test grad((x, n, at) -> x[at[1]]^n, [2.0], 3, [1]) == (8, ([12], NO, NO))
    @test_throws "only Float64" grad(*, 2.0, 1 // 3)
    @test_throws "Use vjp or jacobian" grad(identity, [1.0])
    @test grad(abs2, 3.0 + 4.0im) == (25, (6 + 8im,))
    @test check_grads((z, w) -> exp.(z) .* conj(w), [0.3 + 1im, 0.5im], 2.0 - 1im; order=2)
end

"Its elements are `shown(value)`, and `spacing` is none of them."
struct Sampled{F,S} <: AbstractVector{Float64}
    shown::F
    values::Vector{Float64}
    spacing::S
end
Base.size(v::Sampled) = size(v.values)
Base.getindex(v::Sampled, i::Int) = v.shown(v.values[i])

@testset "no float of an argument is passed over" begin
    area(v) = (v[1] + v[2]) * v.spacing
    @test grad(area, Sampled(identity, [-1.0, 2.0], 3))[2] == ([3, 3],)
    @test grad(area, Sampled(identity, [-1.0, 2.0], 3.0))[2] == ((shown=nothing, values=[3, 3], spacing=1),)
    @test grad(area, Sampled(abs, [-1.0, 2.0], 3))[2][1].values == [-3, 3]
    @test_throws "args[1].s is a Set" grad(p -> p.x, (x=1.0, s=Set(1.0)))
    graph = [Any[1.0] for _ in 1:14]
    foreach(node -> append!(node, graph), graph)
    @test_throws "refer to each other" grad(first, graph[1])
end

scale = 2.0
scaled_sum(x) = scale * sum(x)

@testset "grad is right on every call, and plans once" begin
    function twice()
        global scale = 2.0
        first = grad(scaled_sum, ones(2))[2][1]
        plans = length(PyJDiff.Frontend.EXECUTABLES.entries)
        global scale = 3.0
        return first, grad(scaled_sum, ones(2))[2][1], length(PyJDiff.Frontend.EXECUTABLES.entries) - plans
    end
    @test twice() == ([2, 2], [3, 3], 0)
    foreach(n -> grad(scaled_sum, ones(n)), 1:100)
    @test length(PyJDiff.Frontend.EXECUTABLES.entries) == PyJDiff.Frontend.MAX_EXECUTABLES
end

derivative(f, x) = grad(f, x)[2][1]

@testset "transforms nest" begin
    @test derivative(x -> derivative(y -> derivative(sin, y), x), 0.3) ≈ -cos(0.3)
    @test derivative(x -> x * derivative(y -> x + y, 1.0), 1.0) == 1
    @test derivative(x -> derivative(y -> x * y^2, x), 3.0) == 12
    @test derivative(x -> (kept = Ref{Any}(); derivative(y -> kept[] = x * y, 2x); kept[]), 3.0) == 12
    @test derivative(x -> (v = x .* ones(2); derivative(y -> (v[1] = y * x; y), x); sum(v)), 3.0) == 7
    a, v = sample(2, 3), sample(3)
    @test jacobian(x -> a * x, v) ≈ a
    @test jacobian(x -> a' * x, v[1:2]) ≈ a'
    @test jacobian(m -> m * v, a) ≈ [(i == j) * v[k] for i in 1:2, j in 1:2, k in 1:3]
    @test jacobian((x, s) -> (s * x, s), [1.0, 2.0], 3.0) == (([3 0; 0 3], [1, 2]), ([0, 0], 1))
    @test hessian(x -> x[1]^2 * x[2], [1.0, 2.0]) == [4 2; 2 0]
    @test hessian((x, y) -> x^2 * y, 1.0, 2.0) == ((4, 2), (2, 0))
    @test jvp((x, y) -> (x .* y, length(x)), ([1.0, 2.0], 3.0), ([1.0, 0.0], NO)) == (([3, 6], 2), ([3, 0], NO))
    @test derivative(x -> jvp(sin, (x,), (x,))[2], 0.3) ≈ cos(0.3) - 0.3sin(0.3)
    @test derivative(x -> x * PyJDiff.stop_gradient(x), 3.0) == 3
    @test check_grads((x, n) -> (sin.(x) ./ sum(x), x[1]^n), Float32[1, 2, 3], 2; order=2)
    @test_throws "wrong for args[1].v[2]" check_grads(p -> p.v[1] + p.v[2] * PyJDiff.stop_gradient(p.v[2]), (v=[1.0, 2.0],))
end

@testset "programs" begin
    line = @__LINE__() + 1
    program = trace(((x, s),) -> s > 0 ? sum(x .* s) : 0.0, (ones(2, 3), 1.0))
    @test replace(sprint(show, MIME("text/plain"), program), "  # transforms.jl:$line" => " #") == """
        program(%1: (float64[2, 3], float64[])):
          %2: float64[2, 3] = getindex(%1, 0)
          %3: float64[] = getindex(%1, 1)
          %4: bool[] = less(0.0, %3) #
          guard(%4, true) #
          %5: float64[2, 3] = multiply(%2, %3) #
          %6: float64[] = reduce_sum(%5, [0, 1]) #
          return %6"""
    @test program((ones(2, 3), 2.0)) == 12
    @test_throws "differs" program((ones(2, 3), -2.0))
    @test_throws "The program takes" program((ones(3, 2), 2.0))
    @test derivative(s -> program((ones(2, 3), s))^2, 1.0) == 72
    @test_throws "not nested like" trace(p -> p.a - p.b, (a=1.0, b=2.0))((b=2.0, a=1.0))
    picks = trace((x, i, n) -> x[i] .* n .+ sum(x[x .> 2]), [1.0, 2.0, 3.0], [1, 1], 2)
    @test picks([4.0, 1.0, 2.0], [3, 1], 2) == [8, 12]
    @test_throws "out of bounds" picks([4.0, 1.0, 2.0], [0, 1], 2)
    @test picks([4.0, 1.0, 2.0], [3, 1], 3) == [10, 16]
    @test_throws "differs" picks([4.0, 4.0, 2.0], [3, 1], 2)
end

c_cosine(x) = ccall((:cos, Base.libm_name), Float64, (Float64,), x)
c_length(x) = ccall(:strlen, Csize_t, (Ptr{Float64},), x)

@testset "what would drop a gradient is refused" begin
    v, here = [1.0, 2.0], "transforms.jl:$(@__LINE__() - 4)"
    @test_throws ["foreign function `cos`", "@diffrule c_cosine(x::Float64) x", here] grad(x -> c_cosine(2x), 1.0)
    @test PyJDiff.DEBUG_STATE[].statement.op === :multiply
    @test_throws "@diffrule c_length(x::Vector{Float64}) x" grad(x -> 1.0c_length(x), zeros(1))
    @test_throws "foreign function" grad(x -> try c_cosine(x) catch; 0.0 end, 1.0)
    @test derivative(x -> x * c_cosine(PyJDiff.stop_gradient(x)), 0.0) == 1
    @test_throws "differs" trace(x -> x * eps(x), 3.0)(4.0)
    @test_throws "converted to an integer" grad(x -> sum([0, 0] .= x), v)
    @test_throws "from its bits" grad(x -> reinterpret(Float64, reinterpret(UInt64, x) + 1), 1.0)
    @test_throws "or its text" grad(x -> parse(Float64, strip(" $x")), 1.0)
    @test_throws "through a pointer" grad(x -> (y = zeros(1); p = pointer(y); y[1] = x; GC.@preserve y unsafe_load(p)), 1.0)
    @test_throws "unsafe_wrap" grad(x -> (y = zeros(1); z = unsafe_wrap(Array, pointer(y), 1); y[1] = x; z[1]), 1.0)
    @test_throws "Float16" grad(x -> Float64(Float16(x)), 1.0)
    @test_throws "jl_new_task" grad(x -> fetch(@async 2x), 1.0)
    @test_throws MethodError grad(c_length, 1.0)
    logged = []
    grad(x -> push!(logged, 2x)[1], 1.5)
    @test logged[1] === 3.0 && derivative(x -> x * logged[1], 1.0) == 3
end

@testset "no method is ambiguous" begin
    @test isempty(detect_ambiguities(PyJDiff; recursive=true))
end
