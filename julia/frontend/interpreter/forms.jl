# Functions of numbers in primitives. A function that `IR.elementwise` declares needs nothing here.

"How a function is written in primitives, on operands of one dtype out of `dtypes`."
struct Form
    build::Function
    dtypes::Type
    "What tells the operands for which Julia throws, where a program gives NaN."
    is_outside::Union{Nothing,Function}
end
Form(build::Function, dtypes::Type=Inexact) = Form(build, dtypes, nothing)

const REAL_PART, IMAGINARY_PART, FROM_PARTS = Form(z -> real.(z)), Form(z -> imag.(z)), Form((a, b) -> complex.(a, b))

negated(x::Traced) = Primitives.negative.(x)
is_infinite(x::Traced) = abs.(x) .== Inf
sign_bit(x::Traced) = (x .< 0) .| (1 ./ x .< 0)

function truncated_remainder(a::Traced, b::Traced)
    size = abs.(b)
    return ifelse.(a .< 0, negated(mod.(negated(a), size)), mod.(a, size))
end

"By function and number of arguments."
const FORMS = IdDict{Any,Form}(
    (-, 1) => Form(negated),
    (inv, 1) => Form(x -> 1 ./ x),
    (exp2, 1) => Form(x -> exp.(log(2) .* x)),
    (exp10, 1) => Form(x -> 10 .^ x),
    (sinpi, 1) => Form(x -> sin.(pi .* x)),
    (cospi, 1) => Form(x -> cos.(pi .* x)),
    (tanpi, 1) => Form(x -> tan.(pi .* x)),
    (sind, 1) => Form(x -> sin.(x .* (pi / 180)), Float),
    (cosd, 1) => Form(x -> cos.(x .* (pi / 180)), Float),
    (tand, 1) => Form(x -> tan.(x .* (pi / 180)), Float),
    (mod2pi, 1) => Form(x -> mod.(x, 2pi), Float),
    (atan, 2) => Form((a, b) -> Primitives.arctan2.(a, b), Float),
    (rem, 2) => Form(truncated_remainder, Float),
    (fma, 3) => Form((a, b, c) -> a .* b .+ c, Float),
    (flipsign, 2) => Form((a, b) -> ifelse.(sign_bit(b), negated(a), a), Float),
    (clamp, 3) => Form((x, low, high) -> ifelse.(high .< low, ifelse.(high .< x, high, low), min.(max.(x, low), high)), Float),
    (>, 2) => Form((a, b) -> b .< a, Float),
    (>=, 2) => Form((a, b) -> b .<= a, Float),
    (isless, 2) => Form((a, b) -> (a .< b) .| ((a .== a) .& (b .!= b)) .| ((a .== b) .& (1 ./ a .< 1 ./ b)), Float),
    (signbit, 1) => Form(sign_bit, Float),
    (isinf, 1) => Form(x -> is_infinite(stop_gradient(x)), Float),
)

is_below(bound::Real) = x::Traced -> x .< bound
is_beyond_one(x::Traced) = 1 .< abs.(x)

"By function, what tells the real operands for which it throws."
const OUTSIDE_DOMAIN = IdDict{Any,Function}(
    (f => is_below(0) for f in (sqrt, log, log2, log10))...,
    log1p => is_below(-1),
    acosh => is_below(1),
    (f => is_beyond_one for f in (asin, acos, atanh))...,
    (f => is_infinite for f in (sin, cos, tan, sinpi, cospi, tanpi, sind, cosd, tand))...,
    (^) => (x, p) -> (x .< 0) .& (abs.(x) .< Inf) .& (floor.(p) .< p),
)

"The functions that `@fastmath` calls, and those that they stand for."
const EXACT_FUNCTIONS = IdDict{Any,Any}(
    getglobal(Base.FastMath, fast) => getglobal(Base, exact) for (exact, fast) in Base.FastMath.fast_op if isdefined(Base.FastMath, fast)
)

struct ApplyPrimitive <: Function
    op::Symbol
end
((; op)::ApplyPrimitive)(xs::Traced...) = IR.apply(op, Traced[xs...], Any[])

"The form of `f` for arguments of these `types`, with the dtype in which they meet as its only one; or `nothing`."
function form_for(f, types::Vector{Any})
    # In Julia, `false` times anything is zero.
    !isempty(types) && all(i -> is_dtype(types[i]) && types[i] !== Bool, eachindex(types)) || return nothing
    f = get(EXACT_FUNCTIONS, f, f)
    dtype, form = promote_type(types...), get(FORMS, (f, length(types)), nothing)
    if form === nothing && haskey(IR.ELEMENTWISE_NAMES, f)
        primitive = IR.PRIMITIVES[IR.ELEMENTWISE_NAMES[f]]
        primitive.arity == length(types) && IR.takes(primitive.infer::IR.ElementwiseType, dtype) || return nothing
        form = Form(ApplyPrimitive(primitive.name))
    end
    form !== nothing && dtype <: form.dtypes || return nothing
    is_whole_power = f === (^) && types[2] <: Integer
    return Form(form.build, dtype, dtype <: Real && !is_whole_power ? get(OUTSIDE_DOMAIN, f, nothing) : nothing)
end

guards_domains() = (replay = REPLAY[]; replay !== nothing && replay.guards_domains)

function build_form(form::Form, xs::Vector{Traced}, guards::Bool)::Traced
    isconcretetype(form.dtypes) && (xs = Traced[Primitives.cast(x, form.dtypes) for x in xs])
    # The edge of a domain is no tie.
    guards && form.is_outside !== nothing && guard_against(form.is_outside(map(stop_gradient, xs)...))
    return form.build(xs...)
end

"Integers up to this one are literals in any program, so that the passes can see a small power."
const MAX_LITERAL = 16

"The number `x` as an operand that is to meet others in `dtype`."
function number_operand(tape::Tape, x, dtype::Type)::Traced
    x isa Shadow && return traced(tape, x)
    is_small = x isa Union{Int,Bool} && -MAX_LITERAL <= x <= MAX_LITERAL
    isconcretetype(dtype) && (x = convert(dtype, x))
    return is_small ? IR.literal(tape.builder, typeof(x), real(x)) : traced(tape, x)
end

"`value`, which Julia has computed from `args`, with `form` as its statements."
function compute(tape::Tape, form::Form, args::Vector{Any}, value)
    xs = Traced[number_operand(tape, args[i], form.dtypes) for i in eachindex(args)]
    return tracked(tape, value, build_form(form, xs, tape.replayed && form.is_outside !== nothing && guards_domains()))
end

function apply_form(context::Context, form::Form, call::Vector{Any})
    args = call[2:end]
    for x in args
        # Julia compares a float with an integer exactly.
        (x isa Derived || (x isa Integer && !(x isa Bool) && abs(x) > maxintfloat(IR.real_dtype(form.dtypes)))) && return DECLINED
    end
    return compute(context, form, args, context isa Tape ? on_values(context, call) : UNSET)
end
