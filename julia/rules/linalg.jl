# Linear systems and factorisations, of each matrix in the last two axes. A matrix that cannot be
# factorised gives NaN; whoever must raise instead guards the result.

function check_matrices(a::ArrayType)
    @expect holds_floats(a) && length(a.shape) >= 2 "$a does not hold matrices of floats"
end

function square_type(a::ArrayType)
    check_matrices(a)
    @expect a.shape[end-1] == a.shape[end] "the matrices of $a are not square"
    return a
end

"The type that has an array of `shape` for each matrix of `a`."
per_matrix(a::ArrayType, shape::Int...) = with_shape(a, Int[a.shape[1:end-2]..., shape...])

matrix_axes(a::Traced) = [rank_of(a) - 2, rank_of(a) - 1]
as_rows(v::Traced) = reshape(v, Int[shape_of(v)[1:end-1]..., 1, last(shape_of(v))])
as_columns(v::Traced) = reshape(v, Int[shape_of(v)..., 1])
as_matrices(scalars::Traced) = reshape(scalars, Int[shape_of(scalars)..., 1, 1])
largest_entries(a::Traced) = as_matrices(reduce_max(abs.(a), matrix_axes(a)))

"The row and the column of each entry of the square matrices `a`."
function entry_positions(a::Traced)
    positions = iota(a.builder, last(shape_of(a)))
    return as_columns(positions), as_rows(positions)
end

function on_diagonal(a::Traced)
    row, column = entry_positions(a)
    return row .== column
end

"The lower triangle with its diagonal halved: what, added to its transpose, makes a symmetric `a`."
function lower_half(a::Traced)
    row, column = entry_positions(a)
    return ifelse.(column .< row, a, ifelse.(column .== row, 0.5 .* a, 0))
end

plus_transpose(a::Traced) = a .+ transpose_matrices(a)
minus_transpose(a::Traced) = a .- transpose_matrices(a)

"The gradient of one element of a tuple, as a value even if it is zero."
part_or_zeros(dy::TupleTangent, y::Traced, index::Int) =
    instantiate(from_tangent(y.builder, part(dy, index), element_types(y)[index+1]))

# Gradients that do not exist

"Why a gradient is refused. `check_defined` takes a position in this list."
const UNDEFINED_GRADIENTS = [
    "slogdet has no gradient at a singular matrix. Add a small multiple of the identity, or use det.",
    "The second derivative of det cannot be computed accurately at a matrix that is singular or " *
    "nearly so. Write the determinant out as a polynomial.",
    "Eigenvectors have no gradient where eigenvalues are repeated, or equal to within rounding; " *
    "second derivatives of eigenvalues need it too. Use only the eigenvalues, separate them, or " *
    "pass the eigenvectors through stop_gradient.",
    "Singular vectors have no gradient where singular values are repeated or zero, to within " *
    "rounding; second derivatives of singular values need it too. Use only the singular values, " *
    "separate them, or pass the vectors through stop_gradient.",
    "qr, lstsq and pinv have no gradient at a matrix whose columns are dependent, to within " *
    "rounding. Drop the dependent columns, or regularise the matrix.",
]
const SINGULAR_LOGDET, SINGULAR_COFACTORS, TIED_EIGENVALUES, TIED_SINGULAR_VALUES, DEPENDENT_COLUMNS = 1:5

"`x`, unless any element of `fails` is true: that is an error. It is dead code if `x` is."
@primitive check_defined(x::ArrayType, fails::ArrayType, reason::Int) = begin
    @expect fails.dtype === Bool && reason in eachindex(UNDEFINED_GRADIENTS) "check_defined is malformed"
    x
end
@diffrule check_defined(x, fails, reason) x check_defined(dy, fails, reason)

"Dividing by a relative gap smaller than this leaves less than a third of the digits."
smallest_gap(x::Traced) = Float64(eps(dtype_of(x)))^(2 / 3)

# Linear systems

"Which entries of its matrices `solve` reads."
const LOWER, GENERAL, UPPER = -1, 0, 1

function solution_type(a::ArrayType, b::ArrayType, structure::Int)
    @expect structure in (LOWER, GENERAL, UPPER) "$structure is not the structure of a matrix"
    return product_type(square_type(a), b)
end

solve_transposed(a::Traced, b::Traced, structure::Int) = chain_solve(transpose_matrices(a), b, -structure)

function gradient_of_system(a::Traced, structure::Int, dy::Traced, y::Traced)
    da = matmul(negative.(solve_transposed(a, dy, structure)), transpose_matrices(y))
    structure == GENERAL && return da
    row, column = entry_positions(a)
    return ifelse.(structure == LOWER ? column .<= row : row .<= column, da, 0)
end

"The `y` for which `matmul(a, y)` is `b`."
@primitive solve(a::ArrayType, b::ArrayType, structure::Int) = solution_type(a, b, structure)
@diffrule solve(a, b, structure) a gradient_of_system(a, structure, dy, y)
@diffrule solve(a, b, structure) b solve_transposed(a, dy, structure)

"`solve` in which a column of zeros gives zeros, whatever `a` holds."
@primitive chain_solve(a::ArrayType, b::ArrayType, structure::Int) = solution_type(a, b, structure)
@diffrule chain_solve(a, b, structure) a gradient_of_system(a, structure, dy, y)
@diffrule chain_solve(a, b, structure) b solve_transposed(a, dy, structure)

inverse_transposed(a::Traced) =
    solve_transposed(a, broadcast_to(cast(on_diagonal(a), dtype_of(a)), shape_of(a)), GENERAL)

"The lower factor of the symmetric matrix whose lower triangle is that of `a`."
@primitive cholesky(a::ArrayType) = square_type(a)
@diffrule cholesky(a) a begin
    left = solve_transposed(y, lower_half(matmul(transpose_matrices(y), dy)), LOWER)
    lower_half(plus_transpose(solve_transposed(y, transpose_matrices(left), LOWER)))
end

# Determinants

"The sign of the determinant, and the logarithm of its magnitude."
@primitive slogdet(a::ArrayType) = TupleType(IRType[per_matrix(square_type(a)), per_matrix(a)])
@diffrule slogdet(a) a begin
    weight = part(dy, 1)
    weight isa ZeroTangent && return weight
    fails = (getindex(y, 0) .== 0) .& (weight .!= 0)
    check_defined(as_matrices(weight) .* inverse_transposed(a), fails, SINGULAR_LOGDET)
end

@primitive det(a::ArrayType) = per_matrix(square_type(a))
@diffrule det(a) a as_matrices(dy) .* cofactors(a)

"The signed minors. Unlike the determinant times the inverse, they exist for a singular matrix."
@primitive cofactors(a::ArrayType) = square_type(a)
@diffrule cofactors(a) a begin
    0 in shape_of(a) && return ZeroTangent()
    inverse = inverse_transposed(a)
    # Both terms grow with the condition number, and their difference does not.
    da = as_matrices(reduce_sum(dy .* y, matrix_axes(a))) .* inverse .-
         matmul(matmul(inverse, transpose_matrices(dy)), y)
    accurate = largest_entries(a) .* largest_entries(inverse) .< 1 / smallest_gap(a)
    check_defined(da, (~).(accurate), SINGULAR_COFACTORS)
end

# Spectra

"`gradient`, shared equally among equal `values`, so that it is the same in any basis of theirs."
function share_among_equals(gradient::Traced, values::Traced)
    equal = as_columns(values) .== as_rows(values)
    equal = cast(equal .| on_diagonal(equal), dtype_of(values))
    axis = [rank_of(values)]
    return reduce_sum(equal .* as_rows(gradient), axis) ./ reduce_sum(equal, axis)
end

"""
`a[i, j] / (values[j] - values[i])`, with zeros on the diagonal. A tie is refused even where `a`
is zero: 0 / 0 may stand for any number, as it does in the logarithm of the identity matrix.
"""
function divide_by_gaps(a::Traced, values::Traced, reason::Int)
    gaps, diagonal = as_rows(values) .- as_columns(values), on_diagonal(a)
    tied = (abs.(gaps) .<= smallest_gap(a) .* largest_entries(as_rows(values))) .& (~).(diagonal)
    return check_defined(ifelse.(diagonal, 0, a) ./ ifelse.(diagonal, 1, gaps), tied, reason)
end

"Ascending eigenvalues, and eigenvectors, of the symmetric matrix given by a `triangle` of `a`."
@primitive eigh(a::ArrayType, triangle::Int) = begin
    @expect triangle in (LOWER, UPPER) "$triangle is not a triangle"
    TupleType(IRType[per_matrix(square_type(a), a.shape[end]), a])
end
@diffrule eigh(a, triangle) a begin
    0 in shape_of(a) && return ZeroTangent()
    w, v = getindex(y, 0), getindex(y, 1)
    left = v .* as_rows(share_among_equals(part_or_zeros(dy, y, 0), w))
    dv = part(dy, 1)
    if dv isa Traced
        left = left .+ matmul(v, divide_by_gaps(matmul(transpose_matrices(v), dv), w, TIED_EIGENVALUES))
    end
    da = lower_half(plus_transpose(matmul(left, transpose_matrices(v))))
    triangle == LOWER ? da : transpose_matrices(da)
end

"What the singular vectors of `a`, with the gradients `du` and `dv`, add to its gradient."
function gradient_of_singular_vectors(u::Traced, s::Traced, v::Traced, du::Traced, dv::Traced)
    # A singular value that passes through zero flips one of its two vectors.
    vanishes = as_rows(s) .<= smallest_gap(s) .* largest_entries(as_rows(s))
    u_turn, v_turn = matmul(transpose_matrices(u), du), matmul(transpose_matrices(v), dv)
    turns = minus_transpose(u_turn) .* as_rows(s) .+ as_columns(s) .* minus_transpose(v_turn)
    left = matmul(u, divide_by_gaps(turns ./ (as_rows(s) .+ as_columns(s)), s, TIED_SINGULAR_VALUES))
    # The vectors of the longer side may also leave the space that they span.
    is_tall(x::Traced) = shape_of(x)[end-1] > shape_of(x)[end]
    is_tall(u) && (left = left .+ (du .- matmul(u, u_turn)) ./ as_rows(s))
    da = matmul(left, transpose_matrices(v))
    is_tall(v) && (da = da .+ matmul(u ./ as_rows(s), transpose_matrices(dv .- matmul(v, v_turn))))
    return check_defined(da, vanishes, TIED_SINGULAR_VALUES)
end

"The thin singular value decomposition `(u, s, vh)`."
@primitive svd(a::ArrayType) = begin
    check_matrices(a)
    rows, columns = a.shape[end-1], a.shape[end]
    count = min(rows, columns)
    TupleType(IRType[per_matrix(a, rows, count), per_matrix(a, count), per_matrix(a, count, columns)])
end
@diffrule svd(a) a begin
    0 in shape_of(a) && return ZeroTangent()
    u, s, vh = getindex(y, 0), getindex(y, 1), getindex(y, 2)
    # At zero a singular value has the kink of `abs`.
    da = matmul(u .* as_rows(share_among_equals(part_or_zeros(dy, y, 1), s) .* sign.(s)), vh)
    part(dy, 0) isa ZeroTangent && part(dy, 2) isa ZeroTangent && return da
    du, dv = part_or_zeros(dy, y, 0), transpose_matrices(part_or_zeros(dy, y, 2))
    da .+ gradient_of_singular_vectors(u, s, transpose_matrices(vh), du, dv)
end

"The thin factors `(q, r)` of matrices that have no more columns than rows."
@primitive qr(a::ArrayType) = begin
    check_matrices(a)
    @expect a.shape[end-1] >= a.shape[end] "the matrices of $a are wide"
    TupleType(IRType[a, per_matrix(a, a.shape[end], a.shape[end])])
end
@diffrule qr(a) a begin
    0 in shape_of(a) && return ZeroTangent()
    q, r, dq, dr = getindex(y, 0), getindex(y, 1), part_or_zeros(dy, y, 0), part_or_zeros(dy, y, 1)
    mixing = matmul(r, transpose_matrices(dr)) .- matmul(transpose_matrices(dq), q)
    scaled = dq .+ matmul(q, plus_transpose(lower_half(mixing)))
    column_sizes = as_rows(reduce_max(abs.(r), [rank_of(r) - 2]))
    dependent = on_diagonal(r) .& (abs.(r) .<= smallest_gap(r) .* column_sizes)
    da = transpose_matrices(chain_solve(r, transpose_matrices(scaled), UPPER))
    check_defined(da, dependent, DEPENDENT_COLUMNS)
end
