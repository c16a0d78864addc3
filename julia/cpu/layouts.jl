# The order in memory of the axes of a temporary array. It follows that of its operands, unless that
# would leave its loop with short rows: then the longest axis goes innermost. So an array of points
# is held as one row for each coordinate, and a loop over it is as quick as one over a vector.

"Rows shorter than this are avoided."
const LONG_ROW = 32

"Smaller arrays are row-major."
const FEW_ELEMENTS = 256

"The axes of `shape`, outermost first, in which the memory of `views` is walked most nearly in sequence."
function axis_order(shape::Ints, views::Vector{View})
    length(shape) < 2 && return collect(eachindex(shape))
    # Broadcast arrays and totals are the smaller ones, which stay in the cache in any order.
    voters = all(repeats_elements, views) ? views : filter(!repeats_elements, views)
    # The geometric mean of the strides, so that one array in another order is outvoted.
    function span(axis::Int)
        moving = count(view -> view.strides[axis] != 0, voters)
        return -sum(view -> log2(max(1, abs(view.strides[axis]))), voters; init=0.0) / max(moving, 1)
    end
    spans = Float64[span(axis) for axis in eachindex(shape)]
    return sort!(collect(eachindex(shape)); by=axis -> spans[axis], alg=InsertionSort)
end

"How many elements, innermost in `order`, all the `views` step through evenly."
function row_length(shape::Ints, order::Ints, views::Vector{View})
    count = shape[last(order)]
    for position in length(order)-1:-1:1
        outer, inner = order[position], order[position+1]
        all(view -> view.strides[outer] == view.strides[inner] * shape[inner], views) || break
        count *= shape[outer]
    end
    return count
end

"The order of the axes, without those of size 1, for the result of a loop over `operands` of `shape`."
function result_order(shape::Ints, operands::Vector{View})
    is_plain = prod(shape) < FEW_ELEMENTS || count(>(1), shape) < 2
    order = is_plain || all(repeats_elements, operands) ? collect(eachindex(shape)) : axis_order(shape, operands)
    filter!(axis -> shape[axis] != 1, order)
    is_plain && return order
    longest = findlast(==(maximum(shape)), shape)::Int
    is_short = row_length(shape, order, operands) < LONG_ROW <= shape[longest]
    return is_short ? push!(filter!(!=(longest), order), longest) : order
end

"A new array whose axes lie in `order`."
function ordered_array(dtype::DataType, shape::Ints, order::Ints)
    array, stride = new_array(dtype, shape), item_size(dtype)
    for axis in Iterators.reverse(order)
        array.strides[axis] = stride
        stride *= shape[axis]
    end
    return array
end

"`x`, or a copy of its distinct elements in `order`, if a loop would gather each of them many times."
function along_rows(lowering::Lowering, x::View, order::Ints)
    element_count(x) >= FEW_ELEMENTS && x.shape[last(order)] >= LONG_ROW || return x
    x.strides[last(order)] in (0, item_size(x.dtype)) && return x
    distinct = Int[stride == 0 ? 1 : size for (size, stride) in zip(x.shape, x.strides)]
    3 * prod(distinct) <= element_count(x) || return x
    copy = ordered_array(x.dtype, distinct, order)
    assign!(lowering, :copy, [restride(x, distinct, x.strides)], copy)
    return broadcast_view(copy, x.shape)
end

"`op` of `operands`, which broadcast to `shape`, as a new array."
function elementwise!(lowering::Lowering, op::Symbol, dtype::DataType, shape::Ints, operands::Vector{View})
    inputs = View[broadcast_view(x, shape) for x in operands]
    order = result_order(shape, inputs)
    result = ordered_array(dtype, shape, order)
    assign!(lowering, op, map!(x -> along_rows(lowering, x, order), inputs, inputs), result)
    return result
end

"Longer float32 sums are accumulated in float64, to be as accurate as NumPy's pairwise sums."
const LONG_SUM = 1024

lowest(dtype::DataType) = dtype <: Complex ? dtype(-Inf, -Inf) : typemin(dtype)
highest(dtype::DataType) = dtype <: Complex ? dtype(Inf, Inf) : typemax(dtype)

const NEUTRALS = Dict{Symbol,Function}(:add => zero, :maximum => lowest, :minimum => highest)

"`op` of `inputs` of one shape, merged by `combine` along the zero-based `axes`, which it drops."
function reduce!(lowering::Lowering, combine::Symbol, op::Symbol, inputs::Vector{View}, axes::Ints)
    (; dtype, shape) = first(inputs)
    reduced = Int[size for (axis, size) in enumerate(shape) if !(axis - 1 in axes)]
    0 in shape && return broadcast_view(constant(lowering, NEUTRALS[combine](dtype)), reduced)
    wide = combine === :add && prod(shape[axes.+1]) > LONG_SUM ? sum_dtype(dtype) : dtype
    order = result_order(shape, inputs)
    total = ordered_array(wide, kept_shape(shape, axes), order)
    total.buffer.initial = constant(lowering, NEUTRALS[combine](wide))
    assign!(lowering, op, View[along_rows(lowering, x, order) for x in inputs], broadcast_view(total, shape), combine)
    strides = Int[stride for (axis, stride) in enumerate(total.strides) if !(axis - 1 in axes)]
    return cast_view(lowering, restride(total, reduced, strides), dtype)
end
