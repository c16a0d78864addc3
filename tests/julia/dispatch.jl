# Code that asks about types and shares memory. At 1, v^2 and v have one value and two slopes.

price(v::Float64) = v^2
price(v) = v
extent(v::Vector) = sum(abs2, v)
extent(v) = sum(v)
pair_up(a::T, b::T) where {T} = a * b
pair_up(a, b) = a + b
tuned(v::AbstractFloat; k=1) = k * v^2
tuned(v; k=1) = v
function buffered(v::Vector{T}) where {T<:AbstractFloat}
    out = zeros(T, length(v))
    out .= v .^ 2
    return sum(out)
end
buffered(v) = sum(v)
tolerance(::Type{Float64}) = 3
tolerance(::Type) = 1
by_parameter(v::AbstractVector{T}) where {T} = T <: AbstractFloat ? sum(abs2, v) : sum(v)
careful(v) = try v isa Float64 ? error() : v catch; v^2 end

struct Meter{T}
    length::T
end
(meter::Meter)(v::Float64) = meter.length * v^2
(meter::Meter)(v) = v
Base.:*(meter::Meter{Float64}, k::Int) = meter.length^k
Base.:*(meter::Meter, k::Int) = meter.length

stored_price() = price(stored)
ruled_elsewhere(v::Float64) = v^2
ruled_elsewhere(v) = v
@diffrule ruled_elsewhere(x::Float32) x dy
with_priced_rule(v::Float64) = v^3 / 3
@diffrule with_priced_rule(x) x dy * price(x)
through_c(v::Float64) = c_cosine(v)
through_c(v) = v
fast_norm(v::Vector{Float64}) = v[1] > 0 ? BLAS.nrm2(v) : 0.0
fast_norm(v) = norm(v)
Base.:+(a::Meter{Float64}, b::Meter{Float64}) = Meter(a.length * b.length)
Base.:+(a::Meter, b::Meter) = Meter(a.length + b.length)
weight_of(::BitVector) = 2
weight_of(_) = 1

@testset "a traced value takes the method and the branch of a plain one" begin
    x = [1.0, 2.0]
    @agree (x,) begin
        [price(x[1]), sum(price, x), sum(price.(x)), sum(price(v) for v in x), (sin ∘ price)(x[2]), x[1] |> price, price(x[1:1]...)]
        [extent(x), extent(2x), extent(view(x, 1:1)), extent(view(x, :)), extent(x'), extent([x[1], 1]), buffered(x), by_parameter(x)]
        [pair_up(x[1], 3.0), pair_up(x[1], 3), tuned(x[1]), tuned(x[2]; k=2), x[1] * tolerance(eltype(x)), careful(x[1])]
        [Meter(2.0)(x[1]), sum(Meter(2.0), x), Meter(x[1]) * 3, ruled_elsewhere(x[1]), with_priced_rule(x[2])]
        [x[1] isa AbstractFloat, x isa Vector{Float64}, eltype(x) == Float64, typeof(x[1]) in (Float32, Float64), all(isa.(x, Float64))] * x[1]
    end
    @test derivative(v -> (global stored = v; stored_price()), 1.0) == 2
    @test derivative(v -> v === 2.0 ? v^2 : v, 2.0) == 4
    @test derivative(v -> sizeof(v) * v, 1.0f0) == 4
    @test derivative(extent, view(x, 1:2)) == [1, 1]
    @test hessian(price, 1.0) == 2
    @test statements(v -> price.(v), sample(50)) == statements(v -> price.(v), sample(5))
    @test derivative(v -> v[1] * weight_of(v .> 0) + sum(f(v[2]) for f in (price,)) + invokelatest(price, v[2]), x) == [2, 8]
    @test derivative(v -> reduce(+, [Meter(v), Meter(v)]).length, 3.0) == 6
    @test derivative(v -> sum([Meter(v), Meter(v)]).length, 3.0) == 6
end

@testset "a fallback never stands in for the method of the plain value" begin
    @test derivative(fast_norm, [3.0, 4.0]) ≈ [0.6, 0.8]
    @test_throws "differs" trace(fast_norm, [3.0, 4.0])([-3.0, 4.0])
    @test_throws "@diffrule" derivative(through_c, 0.7390851332151607)  # where the two are equal
end

same_array(v::Vector{Float64}) = v
@diffrule same_array(x) x 3dy
held(box) = box[end]
@nodiff held(box)

@testset "memory is shared as it is for plain values" begin
    x = [1.0, 2.0, 4.0]
    @agree (x,) begin
        (bins = zero(x); view(bins, [1, 1, 2]) .+= x; bins)
        (y = copy(x); z = convert(Array, y); z[1] = 0; y[2] = 0; y + z)
        (y = copy(x); z = +y; z[1] = 0; y)
    end
    @test grad(v -> (y = copy(v); z = same_array(y); z[1] = 0; y[2] = 0; sum(y) + sum(z)), x) == (8, ([0, 0, 4],))
    @test derivative(v -> v * held(Any["a", v]) + v * held((1, 2, 3, 4, 5, 6, v)), 3.0) == 6
end

gain = 2.0
const OFFSETS = [1.0, 2.0]
const CALLS = Ref(0)
amplified(v) = gain * v + OFFSETS[1]
root_or_zero(v) = try sqrt(v) catch; 0v end
shifted_root(v) = v
@diffrule shifted_root(x) x dy * root_or_zero(x)

@testset "a program follows the state that its function reads" begin
    program = trace(amplified, 1.0)
    statements = program.program
    @test program(2.0) == 5 && program.program === statements
    global gain = 3.0
    @test program(2.0) == 7
    OFFSETS[1] = 0
    @test program(2.0) == 6
    @eval amplified(v) = -v
    @test program(2.0) == -2
    @test_throws "changes `CALLS`" trace(v -> v * (CALLS[] += 1), 1.0)
    @test_throws "draws random numbers" trace(v -> v * rand(), 1.0)
    @test_throws "uses `time`" trace(v -> v * time(), 1.0)
    @test_throws "catches an error" trace(root_or_zero, -1.0)
    @test_throws "differs" trace(root_or_zero, 1.0)(-1.0)
    @test trace(v -> derivative(shifted_root, v), 4.0)(-4.0) == 0
    @test_throws DomainError grad(v -> sum((e -> log(e) > 0 ? e : 2e).(v)), [2.0, -1.0])
end
