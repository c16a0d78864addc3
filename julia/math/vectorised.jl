# exp, log and their kin without branches or tables, so that LLVM vectorises loops over them.
# They never throw: NaN, infinities and subnormals give what NumPy gives.

# log(2) in two parts. The high part has trailing zeros, so its product with an exponent is exact.
ln2_high(::Type{Float64}) = 0x1.62e42fep-1
ln2_high(::Type{Float32}) = Float32(0x1.62ep-1)
for T in (Float32, Float64)
    @eval ln2_low(::Type{$T}) = $(T(log(big(2)) - ln2_high(T)))
end

# Taylor series: (exp(r) - 1 - r) / r^2 for |r| <= log(2)/2, and 2(atanh(s) - s) / s^3 in s^2.
for (T, exp_degree, atanh_terms) in ((Float32, 7, 4), (Float64, 13, 10))
    @eval exp_series(::Type{$T}) = $(Tuple(T(1 / factorial(k)) for k in 2:exp_degree))
    @eval atanh_series(::Type{$T}) = $(Tuple(T(2 / (2k + 1)) for k in 1:atanh_terms))
end

"Beyond this magnitude, `exp` is infinite or zero."
exp_limit(::Type{Float64}) = 746.0
exp_limit(::Type{Float32}) = 105.0f0

@inline signed_bits(x::T) where {T<:Float} = reinterpret(Base.inttype(T), x)

@inline power_of_two(::Type{T}, n::Signed) where {T<:Float} =
    reinterpret(T, (n + oftype(n, Base.exponent_bias(T))) << Base.significand_bits(T))

"Adding this to a small number leaves the nearest integer in the low bits of the sum."
@inline rounding_shift(::Type{T}) where {T<:Float} = T(3) * T(1 << (Base.significand_bits(T) - 1))

"`(n, q)` such that `exp(x) == 2^n * (1 + q)`."
@inline function reduced_exp(x::T) where {T<:Float}
    limit = exp_limit(T)
    x = ifelse(x > limit, limit, ifelse(x < -limit, -limit, x))
    shifted = muladd(x, T(1.4426950408889634), rounding_shift(T))
    nearest = shifted - rounding_shift(T)
    r = muladd(nearest, -ln2_low(T), muladd(nearest, -ln2_high(T), x))
    q = muladd(r * r, evalpoly(r, exp_series(T)), r)
    return signed_bits(shifted) - signed_bits(rounding_shift(T)), q
end

"`x * 2^n` for an `x` below 2, in two steps, so that it can reach the subnormals and infinity."
@inline function scale_by_power_of_two(x::T, n::Signed) where {T<:Float}
    half = n >> 1
    # On Intel's processors a product that underflows takes a hundred cycles, and masks make many.
    vanishes = n < -oftype(n, Base.exponent_bias(T) + Base.significand_bits(T))
    return x * ifelse(vanishes, zero(T), power_of_two(T, half)) * power_of_two(T, n - half)
end

@inline function vector_exp(x::T) where {T<:Float}
    n, q = reduced_exp(x)
    return scale_by_power_of_two(one(T) + q, n)
end

@inline function vector_expm1(x::T) where {T<:Float}
    n, q = reduced_exp(ifelse(x < T(-40), T(-40), x))
    scale = power_of_two(T, n)
    result = ifelse(x > T(40), scale_by_power_of_two(one(T) + q, n), muladd(scale, q, scale - one(T)))
    return ifelse(iszero(x), x, result)
end

@inline function vector_tanh(x::T) where {T<:Float}
    n, q = reduced_exp(ifelse(abs(x) > T(20), T(40), 2 * abs(x)))
    scale = power_of_two(T, n)
    grown = muladd(scale, q, scale - one(T))
    total = grown + 2
    ratio = grown / total
    # Make up for rounding the sum and the quotient; (1 - ratio) / 2 is 1 / total, until it cancels.
    excess = ifelse(grown < 2, (total - 2) - grown, (total - grown) - 2)
    residual = muladd(ratio, excess, muladd(-ratio, total, grown))
    return copysign(ifelse(grown < 1024, muladd(residual, muladd(ratio, T(-0.5), T(0.5)), ratio), ratio), x)
end

"`log(x) + correction`, for a `correction` of the size of a rounding error."
@inline function corrected_log(x::T, correction::T) where {T<:Float}
    width = Base.significand_bits(T)
    subnormal = x < floatmin(T)
    bits = signed_bits(ifelse(subnormal, x * T(1 << width), x))
    # x == 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    n = (bits - signed_bits(T(0.7071067811865476))) >> width
    f = reinterpret(T, bits - (n << width)) - one(T)
    exponent = T(n % Int32) - ifelse(subnormal, T(width), zero(T))
    # log(1 + f) == 2 atanh(s) == f - s * (f - tail)
    s = f / (2 + f)
    tail = s * s * evalpoly(s * s, atanh_series(T))
    small = muladd(s, tail - f, muladd(exponent, ln2_low(T), correction))
    result = muladd(exponent, ln2_high(T), f + small)
    special = ifelse(iszero(x), T(-Inf), ifelse(x < 0, T(NaN), x))
    return ifelse((x > 0) & (x < T(Inf)), result, special)
end

@inline vector_log(x::Float) = corrected_log(x, zero(x))

@inline function vector_log1p(x::T) where {T<:Float}
    rounded = one(T) + x
    return ifelse(iszero(x), x, corrected_log(rounded, (x - (rounded - one(T))) / rounded))
end

@inline function logaddexp(a::T, b::T) where {T<:Float}
    gap = ifelse(a == b, zero(T), -abs(a - b))  # equal infinities have no difference
    return ifelse(a > b, a, b) + vector_log1p(vector_exp(gap))
end

"`near`, which vectorises, for the arguments that `reaches` allows, and `far` for the others."
struct WithinReach{F,G,R} <: Function
    near::F
    far::G
    reaches::R
end
@inline ((; near, far, reaches)::WithinReach)(x::Vararg{Number,N}) where {N} = reaches(x...) ? near(x...) : @noinline far(x...)

"Whether three terms of π/2 reduce an angle accurately."
@inline is_moderate_angle(x::Float64) = abs(x) < 0x1p26
@inline is_moderate_angle(x::Float32) = abs(x) < Float32(0x1p14)

# π/2 as a sum; and (sin(r) - r) / r^3 and (cos(r) - 1 + r^2/2) / r^4 in r^2, for |r| <= π/4.
for (T, terms) in ((Float32, 4), (Float64, 8))
    high = T(big(π) / 2)
    middle = T(big(π) / 2 - high)
    @eval quarter_turn(::Type{$T}) = $((high, middle, T(big(π) / 2 - high - middle)))
    @eval sin_series(::Type{$T}) = $(Tuple(T((-1)^k / factorial(2k + 1)) for k in 1:terms))
    @eval cos_series(::Type{$T}) = $(Tuple(T((-1)^k / factorial(2k)) for k in 2:terms+1))
end

"`sin(x + turns * π/2)`"
@inline function turned_sin(x::T, turns::Integer) where {T<:Float}
    high, middle, low = quarter_turn(T)
    shifted = muladd(x, T(2 / π), rounding_shift(T))
    n, quadrant = shifted - rounding_shift(T), signed_bits(shifted) + turns % Base.inttype(T)
    # The angle is r + rest.
    exact, product = fma(-n, high, x), n * middle
    r = exact - product
    rest, square = muladd(-n, low, (exact - r) - product - fma(n, middle, -product)), r * r
    sine = r + muladd(r * square, evalpoly(square, sin_series(T)), rest)
    cosine = one(T) + muladd(square, muladd(square, evalpoly(square, cos_series(T)), T(-0.5)), -r * rest)
    value = ifelse(isodd(quadrant), cosine, sine)
    return ifelse(isodd(quadrant >> 1), -value, value)
end

@inline vector_sin(x::Float) = ifelse(iszero(x), x, turned_sin(x, 0))
@inline vector_cos(x::Float) = turned_sin(x, 1)
