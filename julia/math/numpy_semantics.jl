# Scalar functions that give NumPy's answer where Julia's own would throw or differ.

"`f`, giving NaN instead of a `DomainError` for arguments where `outside` holds."
struct NanOutside{F,O} <: Function
    f::F
    outside::O
end
@inline (guarded::NanOutside)(x::T) where {T<:Float} = guarded.outside(x) ? T(NaN) : guarded.f(x)

is_negative(x::Float) = x < 0
is_below_one(x::Float) = x < 1
is_beyond_one(x::Float) = abs(x) > 1

@inline numpy_sqrt(x::Float) = Base.sqrt_llvm(x)

@inline numpy_add(a::T, b::T) where {T} = a + b
@inline numpy_add(a::Bool, b::Bool) = a | b

@inline numpy_maximum(a::T, b::T) where {T} = ifelse((a > b) | (a != a), a, b)
@inline numpy_minimum(a::T, b::T) where {T} = ifelse((a < b) | (a != a), a, b)

@inline numpy_sign(x::T) where {T} = ifelse(iszero(x), zero(T), sign(x))

function numpy_power(a::T, b::T) where {T<:Float}
    a < 0 && isfinite(a) && !isinf(b) && !isinteger(b) && return T(NaN)
    magnitude = abs(a)^b
    return signbit(a) && isinteger(b) && !isinteger(b / 2) ? -magnitude : magnitude
end
# The tracer guards against negative exponents, which NumPy refuses.
numpy_power(a::T, b::T) where {T<:Integer} = b < 0 ? zero(T) : Base.power_by_squaring(a, b)

function numpy_remainder(a::T, b::T) where {T<:Float}
    r = rem(a, b)
    return iszero(r) ? copysign(zero(T), b) : (r < 0) != (b < 0) ? r + b : r
end

"Whether `a / b` is so small that rounding moves it past one whole number at most."
@inline is_small_quotient(a::T, b::T) where {T<:Float} = (abs(a) * (4 / maxintfloat(T)) < abs(b)) & (abs(b) <= floatmax(T))
@inline is_small_quotient(::Integer, ::Integer) = false

@inline function vector_remainder(a::T, b::T) where {T<:Float}
    quotient = trunc(abs(a) / abs(b))
    quotient -= T(fma(-quotient, abs(b), abs(a)) < 0)
    r = copysign(fma(-quotient, abs(b), abs(a)), a)
    return ifelse(iszero(r), copysign(zero(T), b), ifelse((r < 0) != (b < 0), r + b, r))
end

numpy_remainder(a::T, b::T) where {T<:Integer} = iszero(b) ? zero(T) : mod(a, b)

function floor_divide(a::T, b::T) where {T<:Float}
    iszero(b) && return a / b
    r = rem(a, b)
    quotient = round((a - r) / b) - T(!iszero(r) && (r < 0) != (b < 0))
    return iszero(quotient) ? copysign(zero(T), a / b) : quotient
end
floor_divide(a::T, b::T) where {T<:Integer} = iszero(b) ? zero(T) : b == -1 ? -a : fld(a, b)

"The product of the chain rule: zero if either factor is, even against NaN or infinity."
@inline chain_multiply(a::T, b::T) where {T<:Float} = ifelse(iszero(a) | iszero(b), zero(T), a * b)

"`chain_multiply(a, 1 / b)`, rounded once."
@inline chain_divide(a::T, b::T) where {T<:Float} =
    ifelse(iszero(a) | (abs(b) == T(Inf)), zero(T), a / b)

"Conversion to `T` as NumPy's `astype` does it."
struct Cast{T} <: Function end
@inline (::Cast{T})(x::Real) where {T<:Float} = T(x)
@inline (::Cast{Bool})(x::Real) = !iszero(x)
@inline (::Cast{T})(x::Real) where {T<:Base.BitInteger} = whole_part(x) % T

@inline whole_part(x::Integer) = x
@inline whole_part(x::Float) = ifelse(abs(x) < 0x1p63, unsafe_trunc(Int64, x), typemin(Int64))
@inline (::Cast{UInt64})(x::Float) = ifelse(x < 0x1p63, whole_part(x), whole_part(x - 0x1p64)) % UInt64
