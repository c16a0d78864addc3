# The gamma functions for any argument, computed in Float64. Julia's own libm has that of C.

function gammaln(x::T) where {T<:Float}
    isinf(x) && return x
    return T(ccall((:lgamma_r, Base.libm_name), Float64, (Float64, Ref{Cint}), x, 0))
end

"B(2k) / (2k)! for k = 1, 2, ..., where B are the Bernoulli numbers."
const EULER_MACLAURIN = map(
    (k, bernoulli) -> bernoulli / factorial(2k),
    (1, 2, 3, 4, 5, 6, 7), (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6))

"The derivative of order `n` of the digamma function."
polygamma(n::T, x::T) where {T<:Float} =
    isinteger(n) && 0 <= n <= 100 ? T(polygamma(Int(n), Float64(x))) : T(NaN)

function polygamma(n::Int, x::Float64)
    isnan(x) && return x
    x == 0 && return isodd(n) ? Inf : -1 / x
    x < 0 && (isinteger(x) || isinf(x)) && return isodd(n) ? Inf : NaN
    x < 0 && return (-1)^n * polygamma(n, 1 - x) - pi^(n + 1) * cot_derivative(n, 1 / tanpi(x))
    # n! times the sum of (x + j)^-(n + 1) over j: the first terms one by one, the rest by the series.
    order_factorial, total = prod(Float64, 1:n; init=1.0), 0.0
    while x < 15 + n
        total += x^-(n + 1)
        x += 1
    end
    total += (n == 0 ? -log(x) : x^-n / n) + x^-(n + 1) / 2
    term = (n + 1) * x^-(n + 2)
    for (k, coefficient) in enumerate(EULER_MACLAURIN)
        total += coefficient * term
        term *= (n + 2k) * (n + 2k + 1) / x^2
    end
    return (-1)^(n + 1) * order_factorial * total
end

"The derivative of order `n` of `cot^power`, where the cotangent is `c`; `cot' == -1 - cot^2`."
cot_derivative(n::Int, c::Float64, power::Int=1)::Float64 =
    n == 0 ? c^power : power == 0 ? 0.0 :
    -power * (cot_derivative(n - 1, c, power - 1) + cot_derivative(n - 1, c, power + 1))
