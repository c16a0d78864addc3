function product_type(a::ArrayType, b::ArrayType)
    rank = length(a.shape)
    fits = rank == length(b.shape) >= 2 && a.shape[end] == b.shape[end-1] &&
           a.shape[1:end-2] == b.shape[1:end-2] && a.dtype === b.dtype && a.device === b.device
    @expect fits "cannot multiply $a by $b"
    return with_shape(a, with_entry(a.shape, rank - 1, b.shape[end]))
end

transpose_matrices(x::Traced) = permute(x, [0:rank_of(x)-3; rank_of(x) - 1; rank_of(x) - 2])

"Products of matrices, over leading axes that are the same in both operands."
@primitive matmul(a::ArrayType, b::ArrayType) = product_type(a, b)
@diffrule matmul(a, b) a matmul(dy, transpose_matrices(b))
@diffrule matmul(a, b) b matmul(transpose_matrices(a), dy)

"`matmul` in which zero times anything is zero."
@primitive chain_matmul(a::ArrayType, b::ArrayType) = begin
    @expect holds_floats(a) "chain_matmul is not defined on $a"
    product_type(a, b)
end
@diffrule chain_matmul(a, b) a matmul(dy, transpose_matrices(b))
@diffrule chain_matmul(a, b) b matmul(transpose_matrices(a), dy)
