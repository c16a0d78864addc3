# A matrix product becomes a loop, which can fuse with its neighbours, or a call to a routine.

"A batch of products with up to this many multiplications each is a loop along the batch."
const TINY_PRODUCT = 128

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

"Whether the result is better held by columns: they are the longer, and those of `a` are contiguous."
function is_better_transposed(lowering::Lowering, a::View, b::View)
    rows, columns = a.shape[end-1], b.shape[end]
    columns < LONG_ROW <= rows && a.strides[end-1] == item_size(a.dtype) && return true
    return !(rows < LONG_ROW <= columns) && is_only_transposed(lowering)
end

function product!(lowering::Lowering, func::Function, a::View, b::View)
    result = new_array(a.dtype, with_entry(a.shape, length(a.shape) - 1, b.shape[end]))
    element_count(result) == 0 && return result
    is_large = uses_kernels(a.dtype, a.shape[end-1] * a.shape[end] * b.shape[end])
    factors = View[is_large && !is_readable(x) ? copy_of(lowering, x) : x for x in (a, b)]
    return call!(lowering, func, a.dtype, factors, result)
end

"The product as a sum over a loop of `[batch..., rows, depth, columns]`."
function product_loop!(lowering::Lowering, times::Symbol, a::View, b::View)
    rank, shape = length(a.shape), [a.shape; b.shape[end]]
    left, right = restride(a, shape, [a.strides; 0]), restride(b, shape, insert!(copy(b.strides), rank - 1, 0))
    return reduce!(lowering, :add, times, [left, right], [rank - 1])
end

for (op, times, func) in ((:matmul, :multiply, multiply_matrices), (:chain_matmul, :chain_multiply, chain_multiply_matrices))
    lowers(op) do lowering, type, a::View, b::View
        rows, depth, columns = a.shape[end-1], a.shape[end], b.shape[end]
        depth == 1 && return elementwise!(lowering, times, a.dtype, type.shape, [a, b])
        is_tiny = rows * depth * columns <= TINY_PRODUCT && prod(a.shape[1:end-2]) >= LONG_ROW
        (rows == columns == 1 || is_tiny) && return product_loop!(lowering, times, a, b)
        is_better_transposed(lowering, a, b) || return product!(lowering, func, a, b)
        transposed(product!(lowering, func, transposed(b), transposed(a)))
    end
end
