# How each primitive that is not elementwise becomes views, loops and routines.

lowers(f::Function, op::Symbol) = (LOWERINGS[op] = f)

"The elements of a tuple of arrays, with symbolic zeros made readable."
function tuple_views(lowering::Lowering, elements::Vector{Any}, position::Int)
    types = (lowering.program.statements[current(lowering).args[position]].type::TupleType).elements
    zeros_of(type::ArrayType) = broadcast_view(constant(lowering, zero(type.dtype)), type.shape)
    return View[element === nothing ? zeros_of(types[i]) : element for (i, element) in enumerate(elements)]
end

function cast_view(lowering::Lowering, x::View, dtype::DataType)
    x.dtype === dtype && return x
    result = new_array(dtype, x.shape)
    assign!(lowering, :cast, [x], result)
    return result
end

lowers((lowering, _, _, value) -> constant(lowering, value), :literal)
lowers((_, _, elements, index) -> elements[index+1], :getindex)
lowers((_, _, x) -> x, :stop_gradient)

lowers(:guard) do lowering, _, x, expected
    call!(lowering, check_guard, x.dtype, [dense(lowering, x), dense(lowering, expected)], nothing)
    Any[]
end

# Views

lowers((_, _, x, shape) -> broadcast_view(x, shape), :broadcast_to)
lowers((_, _, x, start, step, shape) -> slice_view(x, start, step, shape), :slice)
lowers((_, type, x, axes) -> restride(x, type.shape, x.strides[axes.+1]), :permute)

lowers(:reshape) do lowering, _, x, shape
    @something reshape_view(x, shape) reshape_view(copy_of(lowering, x), shape)
end

function part_views(whole::View, parts::TupleType, axis::Int)
    step = ones(Int, length(whole.shape))
    starts = part_starts(parts, axis)
    return Any[slice_view(whole, starts[i], step, t.shape) for (i, t::ArrayType) in enumerate(parts.elements)]
end

lowers((_, type, x, axis, _) -> part_views(x, type, axis), :split_axis)

# Writes

lowers(:concatenate) do lowering, type, parts, axis
    result = new_array(type.dtype, type.shape)
    sources = tuple_views(lowering, parts, 1)
    targets = part_views(result, TupleType(IRType[with_shape(type, v.shape) for v in sources]), axis)
    foreach(i -> assign!(lowering, :copy, [sources[i]], targets[i]), eachindex(sources))
    result
end

for (op, combine) in (:set_slice => :set, :add_slice => :add)
    lowers(op) do lowering, _, x, v, start, step
        element_count(v) == 0 && return x
        v = apart_from(lowering, v, x)
        result = writable(lowering, x)
        assign!(lowering, :copy, [v], slice_view(result, start, step, v.shape), combine)
        result
    end
end

# Indexing

"`x` with the rows that `indices` pick laid out densely, and the byte offset of each row."
function locate(lowering::Lowering, x::View, indices::Vector{Any})
    is_dense(x, length(indices) + 1) || (x = copy_of(lowering, x))
    arrays = View[dense(lowering, index) for index in tuple_views(lowering, indices, 2)]
    offsets = new_array(Int64, first(arrays).shape)
    return x, call!(lowering, locate_indices, Int64, pushfirst!(arrays, x), offsets)
end

lowers(:gather) do lowering, type, x, indices
    x, offsets = locate(lowering, x, indices)
    call!(lowering, gather_rows, x.dtype, [x, offsets], new_array(type.dtype, type.shape))
end

for (op, func) in (:scatter => scatter_rows, :scatter_add => scatter_add_rows)
    lowers(op) do lowering, _, x, indices, v
        v = dense(lowering, apart_from(lowering, v, x))
        result, offsets = locate(lowering, writable(lowering, x), indices)
        call!(lowering, func, x.dtype, [offsets, v], result)
    end
end

lowers(:iota) do lowering, type, _
    call!(lowering, count_up, Int64, View[], new_array(Int64, type.shape))
end

lowers(:true_positions) do lowering, type, mask, _
    call!(lowering, find_true_positions, Bool, [dense(lowering, mask)], new_array(Int64, type.shape))
end

lowers(:argsort) do lowering, type, x
    call!(lowering, sort_rows, x.dtype, [dense(lowering, x)], new_array(Int64, type.shape))
end

# Reductions

"Longer float32 sums are accumulated in float64, to be as accurate as NumPy's pairwise sums."
const LONG_SUM = 1024

lowest(dtype::DataType) = dtype <: Complex ? dtype(-Inf, -Inf) : typemin(dtype)
highest(dtype::DataType) = dtype <: Complex ? dtype(Inf, Inf) : typemax(dtype)

const NEUTRALS = Dict{Symbol,Function}(:add => zero, :maximum => lowest, :minimum => highest)

for (op, combine) in (:reduce_sum => :add, :reduce_max => :maximum, :reduce_min => :minimum)
    neutral = NEUTRALS[combine]
    lowers(op) do lowering, type, x, axes
        element_count(x) == 0 && return broadcast_view(constant(lowering, neutral(x.dtype)), type.shape)
        widen = combine === :add && sum_dtype(x.dtype) !== x.dtype && prod(x.shape[axes.+1]) > LONG_SUM
        total = filled_array(constant(lowering, neutral(widen ? sum_dtype(x.dtype) : x.dtype)), type.shape)
        target = broadcast_view(reshape_view(total, kept_shape(x.shape, axes)), x.shape)
        assign!(lowering, :copy, [x], target, combine)
        cast_view(lowering, total, x.dtype)
    end
end

lowers(:cumulative_sum) do lowering, type, x, axis
    shape = [prod(x.shape[1:axis]), x.shape[axis+1], prod(x.shape[axis+2:end])]
    blocks = reshape_view(dense(lowering, x), shape)
    call!(lowering, running_sums, x.dtype, View[blocks], new_array(x.dtype, type.shape))
end

# Products

swap_last_two(values::Ints) = [values[1:end-2]; values[end]; values[end-1]]
transposed(x::View) = restride(x, swap_last_two(x.shape), swap_last_two(x.strides))

"Whether only the transpose of the current matrices is used, as of the gradient of `w` in `x @ w.T`."
function is_only_transposed(lowering::Lowering)
    (; position, program), rank = lowering, length((current(lowering).type::ArrayType).shape)
    last_use = lowering.last_use[position]
    position < last_use <= length(program.statements) || return false
    user = program.statements[last_use]
    return user.op === :permute && user.params[1]::Ints == swap_last_two(collect(0:rank-1)) &&
           !any(i -> position in program.statements[i].args, position+1:last_use-1)
end

function product!(lowering::Lowering, func::Function, a::View, b::View)
    result = new_array(a.dtype, with_entry(a.shape, length(a.shape) - 1, b.shape[end]))
    element_count(result) == 0 && return result
    blas = uses_blas(a.dtype, a.shape[end-1] * a.shape[end] * b.shape[end])
    factors = View[blas && !is_blas_readable(x) ? copy_of(lowering, x) : x for x in (a, b)]
    return call!(lowering, func, a.dtype, factors, result)
end

for (op, func) in (:matmul => multiply_matrices, :chain_matmul => chain_multiply_matrices)
    lowers(op) do lowering, type, a, b
        is_only_transposed(lowering) || return product!(lowering, func, a, b)
        transposed(product!(lowering, func, transposed(b), transposed(a)))
    end
end
