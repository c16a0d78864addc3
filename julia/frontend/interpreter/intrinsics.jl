# Julia's intrinsics in primitives. They read an integer as signed or unsigned by their name, whatever its type.

as_signed(x::Traced) = dtype_of(x) === Bool ? x : Primitives.cast(x, signed(dtype_of(x)))
as_unsigned(x::Traced) = dtype_of(x) === Bool ? x : Primitives.cast(x, unsigned(dtype_of(x)))
integer_op(op::Symbol) = (xs::Traced...) -> emit(xs[1].builder, op, Traced[xs...])

function truncated_quotient(a::Traced, b::Traced)
    guard_against(b .== 0)
    return fld.(a, b) .+ Primitives.cast((mod.(a, b) .!= 0) .& ((a .< 0) .!= (b .< 0)), dtype_of(a))
end

signed_quotient(a::Traced, b::Traced) = (guard_against((a .== typemin(dtype_of(a))) .& (b .== -1)); truncated_quotient(a, b))
integer_remainder(a::Traced, b::Traced) = a .- truncated_quotient(a, b) .* b

"As `isequal` and `===` compare floats."
identical_floats(a::Traced, b::Traced) = ((a .== b) .& (1 ./ a .== 1 ./ b)) .| ((a .!= a) .& (b .!= b))

"`build` on its operands as they are read by `as`. An integer result has the type of the first again."
function reading(as::Function, build::Function)
    return function (xs::Traced...)
        y = build(map(as, xs)...)::Traced
        return dtype_of(y) === Bool ? y : Primitives.cast(y, dtype_of(xs[1]))
    end
end

const INTRINSIC_FORMS = let I = Core.Intrinsics, forms = IdDict{Any,Form}()
    of_floats = (
        add_float=ApplyPrimitive(:add), sub_float=ApplyPrimitive(:subtract), mul_float=ApplyPrimitive(:multiply),
        div_float=ApplyPrimitive(:divide), neg_float=negated, abs_float=ApplyPrimitive(:absolute), sqrt_llvm=ApplyPrimitive(:sqrt),
        max_float=ApplyPrimitive(:maximum), min_float=ApplyPrimitive(:minimum), floor_llvm=ApplyPrimitive(:floor),
        ceil_llvm=ApplyPrimitive(:ceil), trunc_llvm=ApplyPrimitive(:trunc), rint_llvm=ApplyPrimitive(:rint),
        eq_float=ApplyPrimitive(:equal), ne_float=ApplyPrimitive(:not_equal), lt_float=ApplyPrimitive(:less),
        le_float=ApplyPrimitive(:less_equal), fpiseq=identical_floats, fma_float=FORMS[(fma, 3)].build, muladd_float=FORMS[(fma, 3)].build,
        copysign_float=(a, b) -> ifelse.(sign_bit(a) .== sign_bit(b), a, negated(a)),
    )
    of_integers = (
        add_int=integer_op(:add), sub_int=integer_op(:subtract), mul_int=integer_op(:multiply), neg_int=integer_op(:negative),
        and_int=integer_op(:bitwise_and), or_int=integer_op(:bitwise_or), xor_int=integer_op(:bitwise_xor), not_int=integer_op(:invert),
        eq_int=integer_op(:equal), ne_int=integer_op(:not_equal),
        slt_int=reading(as_signed, integer_op(:less)), sle_int=reading(as_signed, integer_op(:less_equal)),
        ult_int=reading(as_unsigned, integer_op(:less)), ule_int=reading(as_unsigned, integer_op(:less_equal)),
        checked_sdiv_int=reading(as_signed, signed_quotient), checked_udiv_int=reading(as_unsigned, truncated_quotient),
        checked_srem_int=reading(as_signed, integer_remainder), checked_urem_int=reading(as_unsigned, integer_remainder),
        flipsign_int=reading(as_signed, (a, b) -> ifelse.(b .< 0, negated(a), a)),
    )
    for (name, build) in pairs((; of_floats..., of_integers...)), variant in (name, Symbol(name, :_fast))
        isdefined(I, variant) && (forms[getglobal(I, variant)] = Form(build, Any))
    end
    forms
end

"For the intrinsics that convert to the type in their first argument, how they read the second."
const CONVERSIONS = let I = Core.Intrinsics
    IdDict{Any,Function}(
        I.sitofp => as_signed, I.uitofp => as_unsigned, I.sext_int => as_signed, I.zext_int => as_unsigned, I.trunc_int => identity,
        I.fpext => identity, I.fptrunc => identity, I.fptosi => identity, I.fptoui => identity, I.bitcast => identity,
    )
end

function conversion_form(as::Function, dtype::DataType)
    convert_to(x::Traced) = dtype === Bool && dtype_of(x) !== Bool ? (x .& 1) .== 1 : Primitives.cast(as(x), dtype)
    return Form(convert_to, Any)
end

"The form of a shift of an integer of type `T` by a known number of `bits`, or `nothing`."
function shift_form(f::Core.IntrinsicFunction, T::DataType, bits::Int)
    I, width = Core.Intrinsics, 8 * Core.sizeof(T)
    T === Bool && return nothing
    f === I.ashr_int && bits >= width - 1 && return Form(reading(as_signed, x -> negated(Primitives.cast(x .< 0, dtype_of(x)))), Any)
    bits >= width && return Form(x -> IR.literal(x.builder, T, 0), Any)
    factor(x::Traced) = IR.literal(x.builder, dtype_of(x), one(dtype_of(x)) << bits)
    build = f === I.shl_int ? (x -> integer_op(:multiply)(x, factor(x))) : reading(f === I.lshr_int ? as_unsigned : as_signed, x -> fld.(x, factor(x)))
    return Form(build, Any)
end

# Inside captured loops, the integer intrinsics that no primitive has are written in those that one has.

function shifted(shift::Core.IntrinsicFunction, x, bits)
    low = foldl((y, n) -> ifelse(bits & n != 0, shift(y, n), y), (1, 2, 4, 8, 16, 32); init=x)
    return ifelse(unsigned(bits) < 0x40, low, shift(x, 64))
end

"Adds neighbouring fields of `n` bits, for ever wider ones."
function counted_ones(x)
    add_fields(y, n) = (mask = typemax(UInt64) ÷ (UInt64(1) << n + 1); (y & mask) + (y >> n & mask))
    return (foldl(add_fields, (1, 2, 4, 8, 16, 32); init=UInt64(unsigned(x))) & 0x7f) % typeof(x)
end

"By intrinsic, a function that takes it and its arguments."
const SPELLED_OUT = let I = Core.Intrinsics
    IdDict{Any,Function}(
        I.shl_int => shifted, I.lshr_int => shifted, I.ashr_int => shifted,
        I.ctpop_int => (_, x) -> counted_ones(x),
        I.cttz_int => (_, x) -> counted_ones(~x & (x - one(x))),
        I.ctlz_int => (_, x) -> counted_ones(~foldl((y, n) -> y | y >>> n, (1, 2, 4, 8, 16, 32); init=x)),
        I.checked_sadd_int => (_, a, b) -> (a + b, (a + b < a) != (b < 0)),
        I.checked_ssub_int => (_, a, b) -> (a - b, (a - b > a) != (b < 0)),
        # A product that wraps is off by a multiple of the type's range.
        I.checked_smul_int => (_, a, b) -> (a * b, abs(Float64(a) * Float64(b) - Float64(a * b)) > typemax(a)),
    )
end

const ON_POINTERS = let I = Core.Intrinsics
    IdSet{Any}([I.pointerref, I.pointerset, I.atomic_pointerref, I.atomic_pointerset, I.atomic_pointerswap, I.atomic_pointermodify,
                I.atomic_pointerreplace, I.llvmcall, I.cglobal, I.atomic_fence])
end

function call_intrinsic(context::Context, f::Core.IntrinsicFunction, args::Vector{Any})
    I = Core.Intrinsics
    if f in ON_POINTERS
        context isa Path && cannot_stage()
        release!(context, args, "is read or written through a pointer")
        return f(plain_values(args)...)
    end
    has_shadow(args) || return f(args...)
    # In a captured loop an enum is an `Aggregate` of its number.
    if context isa Path && f === I.bitcast && (args[1] <: Enum || type_of(args[2]) <: Enum)
        number = type_of(args[2]) <: Enum ? args[2].fields[1] : args[2]
        return args[1] <: Enum ? Aggregate(args[1], Any[call_intrinsic(context, f, Any[Base.Enums.basetype(args[1]), number])], UNSET) :
               call_intrinsic(context, f, Any[args[1], number])
    end
    form, operands = get(INTRINSIC_FORMS, f, nothing), args
    if haskey(CONVERSIONS, f) && is_dtype(args[1])
        is_about_bits = f === I.bitcast && args[1] !== type_of(args[2]) && (args[1] <: Float || type_of(args[2]) <: Float)
        form, operands = is_about_bits ? nothing : conversion_form(CONVERSIONS[f], args[1]), args[2:2]
    elseif (f === I.shl_int || f === I.lshr_int || f === I.ashr_int) && args[2] isa Base.BitInteger && is_dtype(type_of(args[1]))
        form, operands = shift_form(f, type_of(args[1]), Int(min(unsigned(args[2]), 64))), args[1:1]
    end
    is_recorded = form !== nothing && all(i -> is_dtype(type_of(operands[i])) && !(operands[i] isa Derived), eachindex(operands))
    if context isa Path
        is_recorded && return compute(context, form, operands, UNSET)
        is_spelled_out = haskey(SPELLED_OUT, f) && all(x -> type_of(x) <: Base.BitInteger64 && !(x isa Derived), args)
        return is_spelled_out ? dispatch(context, Any[SPELLED_OUT[f], f, args...]) : cannot_stage(; wants_constant=true)
    end
    value = on_values(context, Any[f, args...])
    is_recorded && return compute(context, form, operands, value)
    nodes = foldl(add_nodes!, args; init=Node[])
    value isa AbstractFloat && f !== I.bitcast && fix!(context, nodes, "becomes a $(typeof(value))")
    return any(holds_floats, nodes) ? derived(context, value, nodes) : (foreach(node -> guard!(context, node), nodes); value)
end
