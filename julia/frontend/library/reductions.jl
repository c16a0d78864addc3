# `sum`, `prod`, `maximum`, `minimum` and `count` all arrive at `mapreduce`.

"A tree of products, which has the right derivatives at zeros, where dividing by a factor has not."
function product_over(x::Traced, axes::Ints)
    for axis in reverse(axes)
        while (size = shape_of(x)[axis+1]) > 1
            a, b, odd = IR.elements_of(Primitives.split_axis(x, axis, [size ÷ 2, size ÷ 2, size % 2]))
            halved = dtype_of(x) <: Inexact ? a .* b : integer_op(:multiply)(a, b)
            x = isodd(size) ? joined([halved, odd], axis) : halved
        end
    end
    return x
end

"For each reducing function, its primitives and the elementwise one that it repeats."
const REDUCTIONS = IdDict{Any,Tuple{Function,Symbol}}(
    (op => (Primitives.reduce_sum, :add) for op in (+, Base.add_sum))...,
    (op => (product_over, :multiply) for op in (*, Base.mul_prod))...,
    max => (Primitives.reduce_max, :maximum),
    min => (Primitives.reduce_min, :minimum),
)

add_rule((mapreduce,), Tuple{Any,Any,Numbers}) do tape, call
    (_, f, op, array), dims, init = positional(call), decided(tape, keyword(tape, call, :dims, :)), keyword(tape, call, :init, UNSET)
    haskey(REDUCTIONS, op) && (init === UNSET || is_dtype(type_of(init))) || return DECLINED
    if has_elementwise_rule(Any[f, array]) && array isa Array
        return dispatch(tape, Any[call[1:end-3]..., identity, op, interpret(tape, Any[map, f, array])])
    end
    x = mapped(tape, Any[f, array])
    # A function may give the integer 0 on one side of a branch.
    is_mixed = x === nothing && eltype(type_of(array)) === Float64 && (x = mapped(tape, Any[f, array], Float64)) !== nothing
    x === nothing && return DECLINED
    value = on_values(tape, call)
    is_trackable(typeof(value)) && (!is_mixed || value isa Float64) || return DECLINED
    (reduction, combination), dtype = REDUCTIONS[op], eltype(value)::DataType
    y = reduction(Primitives.cast(x, dtype), Int[i - 1 for i in 1:rank_of(x) if dims isa Colon || i in dims])
    return tracked(tape, value, init === UNSET ? y : emit(tape.builder, combination, [Primitives.cast(traced(tape, init), dtype), y]))
end

# One guard on the answer lets a replayed program through for more values than one on each element.
for (f, reduction) in (any => Primitives.reduce_max, all => Primitives.reduce_min, count => Primitives.reduce_sum)
    add_rule((f,), Tuple{AbstractArray{Bool}}) do tape, call
        has_keywords(call) || isempty(plain(call[2])) ? DECLINED :
        on_whole_arrays(x -> reduction(f === count ? Primitives.cast(x, Int64) : x, collect(0:rank_of(x)-1)), tape, call, call[2:2])
    end
end

add_rule((cumsum,), Tuple{Numbers}) do tape, call
    dims, array = Int(decided(tape, keyword(tape, call, :dims, 1)))::Int, positional(call)[2]
    eltype(type_of(array)) <: Inexact || return DECLINED
    return on_whole_arrays(x -> dims > rank_of(x) ? x : Primitives.cumulative_sum(x, dims - 1), tape, call, Any[array])
end

function substitute(::typeof(norm), x::AbstractArray{<:Inexact}, p::Real=2)
    (isempty(x) || p == 0) && return as_fixed(norm, x, p)
    isinf(p) && return p > 0 ? maximum(abs, x) : minimum(abs, x)
    is_constant = !is_differentiated(p) || p isa Integer
    is_constant && p == 1 && return sum(abs, x)
    # Scaled, so that powers neither overflow nor vanish. The result does not depend on the scale.
    largest = maximum(v -> abs(stop_gradient(v)), x)
    scale = ifelse((largest > 0) & isfinite(largest), largest, one(largest))
    exponent = convert(typeof(scale), p)
    y = is_constant && p == 2 ? sqrt(sum(v -> abs2(v / scale), x)) : sum(v -> abs(v / scale)^exponent, x)^inv(exponent)
    return as_computed(scale * y, norm, x, p)
end

substitute(::typeof(LinearAlgebra.norm2), x::AbstractArray{<:Inexact}) = norm(x)
substitute(::typeof(LinearAlgebra.norm1), x::AbstractArray{<:Inexact}) = norm(x, 1)
substitute(::typeof(LinearAlgebra.normalize), x::AbstractArray{<:Inexact}, p::Real=2) = x ./ norm(x, p)

# Base splits a long sum in halves, by recursion.
function staged_substitute(::typeof(Base.mapreduce_impl), f, op, array::Union{AbstractArray,Broadcasted}, first::Integer, last::Integer, _::Int)
    note_width(last - first + 1)
    total = Base.mapreduce_first(f, op, array[first])
    for i in first+1:last
        total = op(total, f(array[i]))
    end
    return total
end
