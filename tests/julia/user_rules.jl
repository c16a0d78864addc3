# Rules are made wrong on purpose where a test must tell them from the function's own derivative.

weigh(a::Vector{Float64}, b::Vector{Float64}) = a .* b
weigh(a::AbstractVector, b::Real) = a .* b
@diffrule weigh(a, b) a dy .* b

@testset "a missing rule says what to write" begin
    @test derivative(a -> sum(weigh(a, [3.0, 4.0])), [1.0, 2.0]) == [3, 4]
    @test derivative(a -> sum(weigh(a, PyJDiff.stop_gradient(a))), [1.0, 2.0]) == [1, 2]
    line = @__LINE__() + 1
    failure = try grad(a -> sum(weigh(a, a[1])), [1.0, 2.0]) catch error; sprint(showerror, error) end
    @test startswith(failure, "weigh(Vector{Float64}, Float64) has no differentiation rule for argument 2")
    @test endswith(failure, "user_rules.jl:$line")
    (; program, statement) = PyJDiff.DEBUG_STATE[]
    @test statement in program.statements && statement.source.line == line
    include_string(@__MODULE__, replace(match(r"@diffrule.*", failure).match, r"#=.*=#" => "dy .* x1"))
    @test derivative(a -> sum(weigh(a, a[1])), [1.0, 2.0]) == [4, 1]
end

kind(x) = sum(x)
@diffrule kind(x::Vector{T}) where {T<:AbstractFloat} x fill(dy * sizeof(T), length(x))
@diffrule kind(x::Tuple) x (10dy, NO)
@diffrule kind(x::Real) x 7dy
gather_all(first, rest...; factor=1) = factor * (first + sum(sum, rest))
@nodiff gather_all(first, rest...) first
@diffrule gather_all(first, rest...; factor=1) rest ntuple(i -> i * factor * dy, length(rest))
extremes(x::Vector{Float64}) = (minimum(x), (top=maximum(x), at=argmax(x)))
@diffrule extremes(x) x dy[1] .* (x .== y[1]) .+ dy[2].top .* (eachindex(x) .== y[2].at)
energy(s::Spring) = s.stiffness
@diffrule energy(s::Spring) s (rest=dy .* s.rest,)
noise(x::Float64) = x + rand()
@nodiff noise(x)

corner(a) = a[1]
corner(a::Diagonal) = 5a[1]
@diffrule corner(a) a 7dy
frozen(tree) = sum(first(values(tree)))
@nodiff frozen(tree)

deep(t) = t[2].inner.rest[1]
@diffrule deep(t) t (NO, (inner=(rest=[9dy],),))
twice(x) = (x, 2x)
@diffrule twice(x) x 5dy[1] + dy[2]

@testset "a rule sees through wrappers and containers" begin
    @test derivative(x -> deep((1, (inner=Spring(1.0, [x]),))), 1.0) == 9
    @test derivative(x -> sum(first.(twice.([x, x]))) + sum(v -> twice(v)[1], [x]) + sum(twice(x)[1] for _ in 1:600), 1.0) == 5 * 603
    @test grad(v -> corner(Diagonal(v)), [1.0, 2.0]) == (5, ([7, 7],))
    @test derivative(x -> x * frozen(Dict(:a => x)) + x * frozen((layer=(w=x,),)) + x * frozen([(x, x)]), 1.0) == 4
    @test_throws "named function" @macroexpand @diffrule (layer::Layer)(x) x dy
end

@testset "dispatch, varargs, several results and structs" begin
    @test derivative(kind, [1.0]) == [8] && derivative(kind, [1.0f0]) == [4] && derivative(kind, 1.0) == 7
    @test derivative(kind, (1.0, 2.0)) == (10, NO)
    @test derivative(kind, ones(1, 2)) == ones(1, 2)
    @test derivative(x -> kind([x, 2x]), 1.0) == 24
    @test grad((a, b) -> gather_all(a, 1.0, b, 2.0, a; factor=10), 1.0, ones(2))[2] == (40, [20, 20])
    @test derivative(x -> extremes(x)[2].top * extremes(x)[2].at, [1.0, 3.0, 2.0]) == [0, 2, 0]
    @test derivative(energy, Spring(1.0, [2.0, 3.0])).rest == [2, 3]
    value, (slope,) = grad(x -> x * noise(x), 2.0)
    @test value == 2slope
end

c_exp(x::Float64) = ccall((:exp, Base.libm_name), Float64, (Float64,), x)
@diffrule c_exp(x) x dy * y
c_sine(x::Float64) = ccall((:sin, Base.libm_name), Float64, (Float64,), x)
@diffrule c_sine(x) x dy * c_cosine(x)
clip(x) = x
@diffrule clip(x) x dy > 1 ? one(dy) : dy
cubed(m::Matrix{Float64}) = permutedims(m .^ 3)
@diffrule cubed(m) m (vjp(a -> permutedims(a .^ 3), m::Matrix{Float64})[2](dy))[1]
bump!(x) = (x[1] += 1; sum(x))
bump!(x, calls) = (calls[] += 1; x)
@diffrule bump!(x) x dy
@diffrule bump!(x, calls) x dy

@testset "rules that can and cannot be traced" begin
    @test derivative(x -> derivative(y -> derivative(z -> c_exp(2z), y), x), 0.5) ≈ 8ℯ
    @test jvp(c_exp, (1.0,), (2.0,))[2] ≈ 2ℯ
    @test hessian(v -> sum(c_exp.(v)), [0.0, 1.0]) ≈ [1 0; 0 ℯ]
    @test count(==(:custom_vjp), statements(v -> c_exp.(v), ones(9))) == 1
    @test derivative(c_sine, 1.0) == cos(1.0)
    @test jacobian(x -> c_sine.([1, 2, 3] * x), 1.0) ≈ [1, 2, 3] .* cos.(1:3)
    @test_throws "rule of c_sine for argument 1 cannot be traced" hessian(c_sine, 1.0)
    @test_throws "Forward mode" jvp(c_sine, (1.0,), (1.0,))
    @test derivative(x -> 5clip(x), 1.0) == 1 && derivative(x -> clip(x) / 2, 1.0) == 0.5
    m, w = sample(2, 3), sample(3, 2)
    @test derivative(a -> sum(cubed(sin.(a)) .* w), m) ≈ 3 .* sin.(m) .^ 2 .* cos.(m) .* w'
    @test_throws "writes into an argument" grad(bump!, [1.0])
    @test_throws "writes into an argument" grad(x -> bump!(x, Ref(0)), 1.0)
    program = trace(cubed, m)
    @test program(2m) ≈ 8cubed(m) && occursin("opaque(%1, cubed)", string(program))
    program.program = IR.decode_program(IR.parse_json(IR.json_text(IR.encode(program.program))))
    @test program(2m) ≈ 8cubed(m)
end

@testset "a rule that is defined again takes effect at once" begin
    @test derivative(c_exp, 0.0) == 1 && derivative(asinh, 0.0) == 1
    before = CPU.generation()
    @eval @diffrule c_exp(x) x 5dy
    @eval @diffrule asinh(x) x 6 .* dy
    @test derivative(c_exp, 0.0) == 5 && derivative(asinh, 0.0) == 6
    @test CPU.generation() != before
    @eval @diffrule asinh(x) x dy / sqrt(x^2 + 1)
    @test_throws ["with dots", "user_rules.jl"] derivative(asinh, 0.0)
    @eval @diffrule asinh(x) x dy ./ hypot.(x, 1)
    @eval @diffrule ceil(x) x dy
    @test derivative(x -> c_exp(ceil(x)) + sum(ceil(x * k) for k in 1:1000), -0.5001) == 5 + sum(1:1000)
    foreach(Base.delete_method, filter(m -> m.module === @__MODULE__, methods(Primitives.gradient_rule, Tuple{typeof(ceil),Vararg{Any}})))
end

@testset "a new elementwise primitive needs nothing from the front end" begin
    @test statements(v -> scaled_cube.(v, 2.0), ones(2)) == [:scaled_cube]
end

struct Metres <: Real
    value::Float64
end
Base.:+(a::Metres, b::Metres) = Metres(a.value + b.value)
@diffrule Metres(x::Float64) x 2dy.value
@diffrule Base.:+(a::Metres, b::Metres) a (value=3dy.value,)
@nodiff Base.:+(a::Metres, b::Metres) b
flipped(a) = a'
@diffrule flipped(a) a 2dy'
halved(x) = Float16(x)
@diffrule halved(x) x dy

@testset "rules for operators, constructors and wrapped results" begin
    @test derivative(x -> (Metres(x) + Metres(x)).value, 1.0) == 6
    @test derivative(a -> flipped(a)[1, 2], ones(2, 2)) == [0 0; 2 0]
    @test trace(flipped, ones(2, 2))([1.0 2; 3 4]) == [1 3; 2 4]
    @test_throws "can have no gradient" grad(x -> x * halved(x), 1.0)
end
