# Powers, and logarithms to other bases, for vector loops. The logarithm is carried as the sum of two
# floats, so that a result which is representable, such as `2^10` or `log10(1000)`, is exact.

"`x` as the sum of two floats."
two_floats(x::BigFloat) = (Float64(x), Float64(x - Float64(x)))

const TWO_THIRDS, LOG2_E, LOG10_E = two_floats(big(2) / 3), two_floats(1 / log(big(2))), two_floats(1 / log(big(10)))

"The series of `2atanh(s)` from its term in `s^5`, in `s^2`."
const ATANH_TAIL = Tuple(2 / (2k + 1) for k in 2:12)

"The rounded sum and its error, if `a` is zero or the larger."
@inline exact_sum(a::Float64, b::Float64) = (total = a + b; (total, (a - total) + b))

@inline function extended_product(a::Float64, (high, low)::NTuple{2,Float64})
    product = a * high
    return product, muladd(a, low, fma(a, high, -product))
end

@inline is_positive_normal(x::T) where {T<:Float} = (x >= floatmin(T)) & (x <= floatmax(T))

"The logarithm of a positive normal number, to about 64 bits."
@inline function extended_log(x::Float64)
    n = (signed_bits(x) - signed_bits(0.7071067811865476)) >> 52
    f, exponent = reinterpret(Float64, signed_bits(x) - (n << 52)) - 1, Float64(n % Int32)
    # log(1 + f) == 2atanh(s + s_low)
    divisor, divisor_low = exact_sum(2.0, f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    s_low, square = muladd(-s, divisor_low, fma(-s, divisor, f)) * reciprocal, s * s
    cube, cube_low = extended_product(s, (square, fma(s, s, -square)))
    third, third_low = extended_product(cube, TWO_THIRDS)
    series, series_low = exact_sum(2s, third)
    high, low = exact_sum(exponent * ln2_high(Float64), series)
    small = muladd(cube_low, first(TWO_THIRDS), third_low) + s_low * evalpoly(square, (2.0, 2.0, 2.0)) + (series_low + low)
    return exact_sum(high, muladd(exponent, ln2_low(Float64), muladd(cube * square, evalpoly(square, ATANH_TAIL), small)))
end

"`exp(high + low)`"
@inline function extended_exp(high::Float64, low::Float64)
    is_beyond = abs(high) > exp_limit(Float64)
    high, low = ifelse(is_beyond, copysign(exp_limit(Float64), high), high), ifelse(is_beyond, 0.0, low)
    shifted = muladd(high, first(LOG2_E), rounding_shift(Float64))
    nearest = shifted - rounding_shift(Float64)
    r, r_low = exact_sum(muladd(nearest, -ln2_high(Float64), high), muladd(nearest, -ln2_low(Float64), low))
    head, head_low = exact_sum(1.0, r)
    tail = muladd(r * r, evalpoly(r, exp_series(Float64)), muladd(r_low, head, head_low))
    return scale_by_power_of_two(head + tail, signed_bits(shifted) - signed_bits(rounding_shift(Float64)))
end

@inline positive_power(a::Float64, b::Float64) = extended_exp(extended_product(b, extended_log(a))...)
@inline positive_power(a::Float32, b::Float32) = Float32(vector_exp(b * vector_log(Float64(a))))

@inline is_ordinary_power(a::T, b::T) where {T<:Float} = (iszero(a) | is_positive_normal(abs(a))) & (abs(b) <= floatmax(T))
@inline is_ordinary_power(::Integer, ::Integer) = false

@inline function vector_power(a::T, b::T) where {T<:Float}
    of_zero = ifelse(b > 0, zero(T), ifelse(b < 0, T(Inf), one(T)))
    magnitude, is_whole = ifelse(iszero(a), of_zero, positive_power(abs(a), b)), trunc(b) == b
    signed = ifelse(is_whole & (trunc(b / 2) != b / 2), copysign(magnitude, a), magnitude)
    return ifelse((a < 0) & !is_whole, T(NaN), signed)
end

@inline function scaled_log(x::Float64, factor::NTuple{2,Float64})
    high, low = extended_log(x)
    product, product_low = extended_product(high, factor)
    return product + muladd(low, first(factor), product_low)
end
@inline scaled_log(x::Float32, factor::NTuple{2,Float64}) = Float32(vector_log(Float64(x)) * first(factor))

@inline vector_log2(x::Float) = scaled_log(x, LOG2_E)
@inline vector_log10(x::Float) = scaled_log(x, LOG10_E)
