# Base's functions of numbers that work on bits, or that take a shortcut at some values which keeps the value and loses the gradient.

"`f(args...)` as Julia computes it, with the derivatives of `y`, which is the same but for rounding."
as_computed(y, f, args...) = f(args...)

add_rule((as_computed,); serves=:both) do context, call
    context isa Path && return call[2]
    value = on_values(context, call[3:end])
    return holds_shadows(context, call[2:2]) && is_trackable(typeof(value)) ? tracked(context, value, traced(context, call[2])) : value
end

"Whether `x` holds anything that is differentiated. Inside a captured loop that is taken to be so."
is_differentiated(x) = false

add_rule((context, call) -> context isa Path || any(has_gradient, nodes_in(context, call[2:2])), (is_differentiated,); serves=:both)

const EQUALITY = INTRINSIC_FORMS[Core.Intrinsics.eq_float]

# Where `iszero` or `isone` leads to a special case, the function runs again without it (`ties.jl`).
add_rule((iszero, isone), Tuple{Float}; serves=:both) do context, call
    x, special = call[2], convert(type_of(call[2]), call[1] === isone)
    x isa Shadow && !(x isa Derived) || return DECLINED
    if context isa Path
        is_special = compute(context, EQUALITY, Any[x, special], UNSET)
        staged(context, x).is_varied || return is_special
        context.stage.omissions += 1
        check!(context, operation!(context, :invert, Bool, Any[is_special]))
        return false
    end
    is_special = compute(context, EQUALITY, Any[x, special], x.value == special)
    plain(is_special) && has_gradient(x.node) || return is_special
    decided(context, is_special)
    ties = (x.node.tape::Tape).ties
    return !get(ties.skipped, ties.special_cases += 1, false)
end

add_rule((Type{<:Integer},), Tuple{Float}; serves=:both) do context, call
    x = call[2]
    context isa Path && return x isa Shadow && staged(context, x).is_varied ? cannot_stage() : DECLINED
    x isa Scalar && has_gradient(x.node) && isinteger(x.value) &&
        refuse("A differentiated value is converted to an integer, which would drop its gradient. " *
               "Store it in an array of floats, or use `round(Int, x)` if it should have none.")
    return DECLINED
end

# Steps, which have no gradient and no primitive.
add_rule((eps, exponent, hash), Tuple{Float,Vararg{UInt}}) do tape, call
    guard_all!(tape, call)
    return on_values(tape, call)
end

const MODULO = Form((a, b) -> (guard_against(b .== 0); mod.(a, b)), Int64)

# Base's own would hide from the loop's code that the result is a valid index.
add_rule((path, call) -> has_shadow(call) ? compute(path, MODULO, call[2:3], UNSET) : DECLINED, (mod,), Tuple{Int,Int}; serves=:staged)

# The sign of a zero is no tie.
substitute(::typeof(*), flag::Bool, x::Float) = ifelse(flag, x, copysign(zero(x), stop_gradient(x)))

substitute(::typeof(sincos), x::Inexact) = (sin(x), cos(x))
substitute(::typeof(Base.FastMath.sincos_fast), x::Inexact) = (sin(x), cos(x))
substitute(::typeof(sincospi), x::Inexact) = (sinpi(x), cospi(x))
substitute(::typeof(sincosd), x::Float) = (sind(x), cosd(x))
substitute(::typeof(hypot), a::Float, b::Float, c::Float, rest::Float...) = hypot(hypot(a, b), c, rest...)
substitute(::typeof(cis), z::ComplexFloat) = exp(im * z)
substitute(::typeof(Base.FastMath.pow_fast), x::Float, ::Val{n}) where {n} = x^n

# In two halves, since the factor alone may not be a float.
substitute(::typeof(ldexp), x::T, n::Integer) where {T<:Float} = as_computed(x * exp2(T(n ÷ 2)) * exp2(T(n - n ÷ 2)), ldexp, x, n)
substitute(::typeof(frexp), x::Float) = x == 0 || !isfinite(x) ? (x, 0) : (ldexp(x, -exponent(x) - 1), exponent(x) + 1)
substitute(::typeof(significand), x::Float) = x == 0 || !isfinite(x) ? x : ldexp(x, -exponent(x))
substitute(::typeof(nextfloat), x::Float, n::Integer) = x + (as_fixed(nextfloat, x, n) - stop_gradient(x))
substitute(::typeof(rem2pi), x::T, mode::RoundingMode) where {T<:Float} = as_computed(x - 2T(pi) * round(x / 2T(pi), mode), rem2pi, x, mode)

"`f(args...)`, which has no gradient. A replayed program holds only for these `args`."
as_fixed(f, args...) = f(args...)

add_rule((as_fixed,); serves=:both) do context, call
    context isa Path && cannot_stage()
    guard_all!(context, call[3:end])
    return on_values(context, call[2:end])
end

"The Taylor coefficients of `sin(t) / t` in `t^2`, enough for `abs(t) < 0.5`."
const SINC_SERIES = ntuple(k -> (-1)^(k - 1) / factorial(2k - 1), 9)
const COSC_SERIES = ntuple(k -> 2k * SINC_SERIES[k+1], 8)

function substitute(::typeof(sinc), x::T) where {T<:Inexact}
    t = pi * x
    return as_computed(abs(stop_gradient(t)) < 0.5 ? evalpoly(t^2, map(real(T), SINC_SERIES)) : isinf(x) ? zero(x) : sinpi(x) / t, sinc, x)
end

function substitute(::typeof(cosc), x::T) where {T<:Inexact}
    t = pi * x
    y = abs(stop_gradient(t)) < 0.5 ? pi * t * evalpoly(t^2, map(real(T), COSC_SERIES)) : isinf(x) ? zero(x) : (cospi(x) - sinpi(x) / t) / x
    return as_computed(y, cosc, x)
end

"`f(args...)` as Julia computes it now. What it gives has no statements, so the caller must supply them."
as_model(f, args...) = f(args...)

add_rule((context, call) -> context isa Path ? cannot_stage() : on_values(context, call), (as_model,); serves=:both)

"The range `model`, with the statements of one that goes from `start` by `step`. Base finds its fields from the bits of its ends."
function range_like(model::StepRangeLen, start, step)
    like(part::Base.TwicePrecision, y) = Base.TwicePrecision(like(part.hi, y), like(part.lo, 0 * stop_gradient(y)))
    like(part, y) = as_computed(y, identity, part)
    # Both depend on both, so that neither is left as a constant of the model.
    anchor = start + (model.offset - 1) * step
    return typeof(model)(like(model.ref, anchor), like(model.step, step + 0 * stop_gradient(anchor)), model.len, model.offset)
end

substitute(::Colon, start::T, step::T, stop::T) where {T<:Float} = range_like(as_fixed(:, start, step, stop), start, step)
substitute(::typeof(Base.range_start_step_length), start::T, step::T, count::Integer) where {T<:Float} =
    range_like(as_model(Base.range_start_step_length, start, step, as_fixed(Int, count)), start, step)
substitute(::typeof(Base.range_start_stop_length), start::T, stop::T, count::Integer) where {T<:Float} =
    range_like(as_model(Base.range_start_stop_length, start, stop, as_fixed(Int, count)), start, (stop - start) / max(count - 1, 1))

# The low bits that this splits off are a step function.
substitute(::typeof(Base.truncbits), x::Float, bits::Integer) = x - (stop_gradient(x) - as_fixed(Base.truncbits, x, bits))
