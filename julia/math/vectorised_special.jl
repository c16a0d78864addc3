# The error and gamma functions without branches, for vector loops. They are computed in Float64,
# but for `erf` in Float32, which is an activation function.

"Left to itself, Julia would call `evalpoly` for so many terms, which keeps a loop scalar."
@inline long_polynomial(x::Real, coefficients::Tuple) = @inline evalpoly(x, coefficients)

"The series of `erf(x) / x` in `x^2`, for `|x| <= 1`."
const ERF_SERIES = Tuple(Float64(2 / sqrt(big(π)) * (-1)^k / (factorial(big(k)) * (2k + 1))) for k in 0:17)

"Beyond this, `erfc` underflows."
const ERFC_LIMIT = 27.5

"The coefficients of the polynomial that equals `f` at `count` Chebyshev points between `low` and `high`."
function interpolating_polynomial(f, low::BigFloat, high::BigFloat, count::Int)
    points = [(low + high) / 2 + (high - low) / 2 * cospi(big(2k - 1) / 2count) for k in 1:count]
    return Tuple(Float64.([t^k for t in points, k in 0:count-1] \ map(f, points)))
end

"`(x + 3) exp(x^2) erfc(x)` in `(x - 3) / (x + 3)`, from 1/2 to the limit. The values come from Laplace's continued fraction."
const ERFC_POLYNOMIAL = interpolating_polynomial(big(-5) / 7, big(ERFC_LIMIT - 3) / (ERFC_LIMIT + 3), 22) do t
    x = 3 * (1 + t) / (1 - t)
    (x + 3) / sqrt(big(π)) / foldl((tail, k) -> x + k / 2 / tail, 4000:-1:1; init=x)
end

@inline erf_near_zero(x::Float64) = x * long_polynomial(x * x, ERF_SERIES)

@inline function erfc_of_magnitude(x::Float64)
    x = ifelse(abs(x) > ERFC_LIMIT, ERFC_LIMIT, abs(x))
    reciprocal, square = 1 / (x + 3), x * x
    return long_polynomial((x - 3) * reciprocal, ERFC_POLYNOMIAL) * reciprocal * extended_exp(-square, fma(-x, x, square))
end

@inline erf(x::Float64) = ifelse(abs(x) < 1, erf_near_zero(x), copysign(1 - erfc_of_magnitude(x), x))

# `erf(x) / x` in `x^2` up to 1; and `log(erfc(x))` in `x - 1`, from there to 4, where `erf` rounds to 1.
const SINGLE_ERF = Float32.(interpolating_polynomial(t -> long_polynomial(t, ERF_SERIES), big(0.0), big(1.0), 7))
const SINGLE_LOG_ERFC = Float32.(interpolating_polynomial(t -> log(erfc_of_magnitude(Float64(t + 1))), big(0.0), big(3.0), 10))

@inline function erf(x::Float32)
    tail = vector_exp(long_polynomial(ifelse(abs(x) > 4, 3.0f0, abs(x) - 1), SINGLE_LOG_ERFC))
    return ifelse(abs(x) < 1, x * long_polynomial(x * x, SINGLE_ERF), copysign(1 - tail, x))
end

@inline function erfc(x::T) where {T<:Float}
    wide, tail = Float64(x), erfc_of_magnitude(Float64(x))
    return T(ifelse(abs(wide) < 0.5, 1 - erf_near_zero(wide), ifelse(wide < 0, 2 - tail, tail)))
end

"`zeta(k) - 1`, by its first terms and the Euler-Maclaurin formula."
function zeta_less_one(k::Int, start::BigFloat=big(200.0))
    corrections = sum(c * prod(big(k):k+2j-2) / start^(k + 2j - 1) for (j, c) in enumerate(EULER_MACLAURIN))
    return sum(j -> j^-k, 2:start-1) + start^(1 - k) / (k - 1) + start^-k / 2 + corrections
end

# The series of `gammaln(2 + z) / z` and of `digamma(2 + z)`, for `|z| <= 1/2`.
const DIGAMMA_SERIES, GAMMALN_SERIES = let
    terms = BigFloat[1 - big(MathConstants.eulergamma); [(-1)^k * zeta_less_one(k) for k in 2:28]]
    Tuple(Float64.(terms)), Tuple(Float64.(terms[1:26] ./ (1:26)))
end

# Their asymptotic series in `1 / x^2`, which serve from `STIRLING_FROM` on.
const STIRLING_FROM = 10
const DIGAMMA_TAIL = Tuple(c * factorial(2k - 1) for (k, c) in enumerate(EULER_MACLAURIN))
const GAMMALN_TAIL = Tuple(c * factorial(2k - 2) for (k, c) in enumerate(EULER_MACLAURIN))
const STIRLING_CONSTANT = Float64((log(2 * big(π)) - 1) / 2)

"""
For `x` below `STIRLING_FROM`: `(z, sign, factor, slope)` such that `gamma(x)` is
`gamma(2 + z) * factor^sign`. The `slope` is the derivative of the factor.
"""
@inline function reduced_gamma(x::Float64)
    whole = round(x)
    z, factor, slope = x - whole, 1.0, 0.0
    Base.Cartesian.@nexprs 8 j -> begin
        term = z + (j + 1)
        slope = ifelse(j + 1 < whole, muladd(slope, term, factor), slope)
        factor = ifelse(j + 1 < whole, factor * term, factor)
    end
    factor = ifelse(whole < 1, muladd(x, x, x), ifelse(whole < 2, x, factor))
    slope = ifelse(whole < 1, 2x + 1, ifelse(whole < 2, 1.0, slope))
    return z, ifelse(whole < 2, -1.0, 1.0), factor, slope
end

@inline function vector_gammaln(given::T) where {T<:Float}
    x = Float64(given)
    (z, sign, factor, _), is_large, reciprocal = reduced_gamma(x), x >= STIRLING_FROM, 1 / x
    logarithm = vector_log(ifelse(is_large, x, factor))
    large = muladd(x - 0.5, logarithm - 1, muladd(reciprocal, long_polynomial(reciprocal * reciprocal, GAMMALN_TAIL), STIRLING_CONSTANT))
    return T(ifelse(is_large, large, muladd(z, long_polynomial(z, GAMMALN_SERIES), sign * logarithm)))
end

@inline is_ordinary_digamma(n::T, x::T) where {T<:Float} = iszero(n) & is_positive_normal(x)

@inline function vector_digamma(_::T, given::T) where {T<:Float}
    x = Float64(given)
    (z, sign, factor, slope), is_large = reduced_gamma(x), x >= STIRLING_FROM
    ratio = ifelse(is_large, 1.0, slope) / ifelse(is_large, x, factor)
    large = vector_log(x) - ratio * muladd(ratio, long_polynomial(ratio * ratio, DIGAMMA_TAIL), 0.5)
    return T(ifelse(is_large, large, muladd(sign, ratio, long_polynomial(z, DIGAMMA_SERIES))))
end
