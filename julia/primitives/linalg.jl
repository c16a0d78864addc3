# Linear systems and factorisations, of each matrix in the last two axes. A matrix that cannot be
# factorised gives NaN; whoever must raise instead guards the result.
# The gradients of complex matrices are conjugated (see complex.jl), so the rules of factorisations
# that are not holomorphic are the usual ones, applied to conjugated factors.

function check_matrices(a::ArrayType)
    @expect a.dtype <: Inexact && length(a.shape) >= 2 "$a does not hold matrices of floats"
end

function square_type(a::ArrayType)
    check_matrices(a)
    @expect a.shape[end-1] == a.shape[end] "the matrices of $a are not square"
    return a
end

"The type that has an array of `shape` for each matrix of `a`."
per_matrix(a::ArrayType, shape::Ints) = with_shape(a, [a.shape[1:end-2]; shape])

real_type(t::ArrayType) = with_dtype(t, real_dtype(t.dtype))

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

"The lower triangle with its diagonal halved: what, added to its adjoint, makes a Hermitian `a`."
function lower_half(a::Traced)
    row, column = entry_positions(a)
    return ifelse.(column .< row, a, ifelse.(column .== row, 0.5 .* a, 0))
end

adjoints(a::Traced) = conjugated(transpose_matrices(a))
plus_adjoint(a::Traced) = a .+ adjoints(a)
minus_adjoint(a::Traced) = a .- adjoints(a)

"The gradient of one element of a tuple, as a value even if it is zero."
part_or_zeros(dy::TupleTangent, y::Traced, index::Int) =
    instantiate(from_tangent(y.builder, part(dy, index), element_types(y)[index+1]))

# Gradients that do not exist

"Why a gradient is refused. `check_defined` takes a position in this list."
const UNDEFINED_GRADIENTS = [
    "slogdet has no gradient at a singular matrix. Add a small multiple of the identity, or use det.",
    "The second derivative of det cannot be computed accurately at a matrix that is singular or " *
    "nearly so. Write the determinant out as a polynomial.",
    "Eigenvectors have no gradient where their eigenvalues are repeated, or equal to within rounding; " *
    "second derivatives need that of every vector. Pick the vectors of simple eigenvalues by indexing, " *
    "use only the eigenvalues, separate them, or pass the eigenvectors through stop_gradient.",
    "Singular vectors have no gradient where their singular values are repeated or zero, to within " *
    "rounding; second derivatives need that of every vector. Pick the vectors of the other values by " *
    "indexing, use only the singular values, separate them, or pass the vectors through stop_gradient.",
    "qr, lstsq and pinv have no gradient at a matrix whose columns are dependent, to within " *
    "rounding. Drop the dependent columns, or regularise the matrix.",
    "The result depends on the phase of a complex eigenvector or singular vector, which jumps at this " *
    "matrix. Use the vectors in a way that does not, such as through abs or an outer product.",
    "Eigenvalues have no gradient that can be computed at a matrix that is defective or nearly so. " *
    "Separate the eigenvalues or, if the matrix is Hermitian, use eigh.",
    "The extra vectors of svd with full_matrices=True, or of qr with mode='complete', are an arbitrary " *
    "basis and have no gradient. Use only the leading vectors, or pass the others through stop_gradient.",
]
const SINGULAR_LOGDET, SINGULAR_COFACTORS, TIED_EIGENVALUES, TIED_SINGULAR_VALUES, DEPENDENT_COLUMNS,
    ARBITRARY_PHASE, DEFECTIVE_MATRIX, ARBITRARY_BASIS = 1:8

"`x`, unless any element of `fails` is true: that is an error. It is dead code if `x` is."
@primitive check_defined(x::ArrayType, fails::ArrayType, reason::Int; may_fail, leading_axes) = begin
    @expect fails.dtype === Bool && 1 <= reason <= length(UNDEFINED_GRADIENTS) "check_defined is malformed"
    x
end
@diffrule check_defined(x, fails, reason) x check_defined(dy, fails, reason)

rounding_of(x::Traced) = Float64(eps(real_dtype(dtype_of(x))))::Float64

"Dividing by a relative gap smaller than this leaves less than a third of the digits."
smallest_gap(x::Traced) = rounding_of(x)^(2 / 3)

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
@primitive solve(a::ArrayType, b::ArrayType, structure::Int; linear=1, keeps_zeros, costly) = solution_type(a, b, structure)
@diffrule solve(a, b, structure) a gradient_of_system(a, structure, dy, y)
@diffrule solve(a, b, structure) b solve_transposed(a, dy, structure)

"`solve` in which a column of zeros gives zeros, whatever `a` holds."
@primitive chain_solve(a::ArrayType, b::ArrayType, structure::Int; linear=1) = solution_type(a, b, structure)
@diffrule chain_solve(a, b, structure) a gradient_of_system(a, structure, dy, y)
@diffrule chain_solve(a, b, structure) b solve_transposed(a, dy, structure)

"A shared matrix is factorised once, for the right-hand sides of all members side by side."
function batch_solve(builder::Builder, batching::Batching)
    (; statement, size, batched), (a, b) = batching, batching.args
    batched[1] && return emit(builder, statement.op, all_batched(batching), statement.params)
    shape = shape_of(b)
    rank = length(shape)
    beside = permute(b, [1:rank-2; 0; rank - 1])
    columns = reshape(beside, [shape[2:end-1]; size * shape[end]])
    solved = emit(builder, statement.op, [a, columns], statement.params)
    return permute(reshape(solved, shape_of(beside)), [rank - 2; 0:rank-3; rank - 1])
end
set_rules(:solve, :chain_solve; batch=batch_solve)

inverse_transposed(a::Traced) =
    solve_transposed(a, broadcast_to(cast(on_diagonal(a), dtype_of(a)), shape_of(a)), GENERAL)

"The lower factor of the Hermitian matrix whose lower triangle is that of `a`."
@primitive cholesky(a::ArrayType; leading_axes, keeps_zeros, costly) = square_type(a)
@diffrule cholesky(a) a begin
    left = solve_transposed(y, lower_half(matmul(transpose_matrices(y), dy)), LOWER)
    lower_half(plus_adjoint(solve_transposed(y, adjoints(left), LOWER)))
end

# Determinants

"The sign of the determinant, and the logarithm of its magnitude."
@primitive slogdet(a::ArrayType; leading_axes, keeps_zeros, costly) =
    TupleType(IRType[per_matrix(square_type(a), Int[]), real_type(per_matrix(a, Int[]))])
@diffrule slogdet(a) a begin
    weight = part(dy, 1)
    if is_complex(a)  # the sign's angle is the imaginary part of the logarithm
        weight = complex.(part_or_zeros(dy, y, 1), imag.(part_or_zeros(dy, y, 0) .* getindex(y, 0)))
    end
    weight isa ZeroTangent && return weight
    fails = (getindex(y, 0) .== 0) .& (weight .!= 0)
    check_defined(as_matrices(weight) .* inverse_transposed(a), fails, SINGULAR_LOGDET)
end

@primitive det(a::ArrayType; leading_axes, turns, costly) = per_matrix(square_type(a), Int[])
@diffrule det(a) a as_matrices(dy) .* cofactors(a)

"The signed minors. Unlike the determinant times the inverse, they exist for a singular matrix."
@primitive cofactors(a::ArrayType; leading_axes) = square_type(a)
@diffrule cofactors(a) a begin
    0 in shape_of(a) && return ZeroTangent()
    inverse = inverse_transposed(a)
    # Both terms grow with the condition number, and their difference does not.
    da = as_matrices(reduce_sum(dy .* y, matrix_axes(a))) .* inverse .-
         matmul(matmul(inverse, transpose_matrices(dy)), y)
    size = largest_entries(a)  # in a rule, zero times infinity is zero
    accurate = (0 .< size) .& (size .* largest_entries(inverse) .< 1 / smallest_gap(a))
    check_defined(da, (~).(accurate), SINGULAR_COFACTORS)
end

# Orthogonal factors

"The thin factors `(q, r)` of matrices that have no more columns than rows."
@primitive qr(a::ArrayType; leading_axes, costly, ambiguous) = begin
    check_matrices(a)
    @expect a.shape[end-1] >= a.shape[end] "the matrices of $a are wide"
    TupleType(IRType[a, per_matrix(a, [a.shape[end], a.shape[end]])])
end
@diffrule qr(a) a begin
    0 in shape_of(a) && return ZeroTangent()
    q, r = conjugated(getindex(y, 0)), conjugated(getindex(y, 1))
    dq, dr = part_or_zeros(dy, y, 0), part_or_zeros(dy, y, 1)
    mixing = matmul(r, adjoints(dr)) .- matmul(adjoints(dq), q)
    scaled = dq .+ matmul(q, plus_adjoint(lower_half(mixing)))
    check_defined(adjoints(chain_solve(r, adjoints(scaled), UPPER)), are_dependent(r), DEPENDENT_COLUMNS)
end

"True on the diagonal of a triangular factor, for each column that depends on those before it."
function are_dependent(r::Traced)
    column_sizes = as_rows(reduce_max(abs.(r), [rank_of(r) - 2]))
    return on_diagonal(r) .& (abs.(r) .<= smallest_gap(r) .* column_sizes)
end

"The factorisations that `complement` can complete."
const OF_QR, OF_SVD = 0, 1

"The orthonormal columns that make the longer factor of `a` square: `q`, `u`, or the adjoint of `vh`."
@primitive complement(a::ArrayType, factorisation::Int; leading_axes, ambiguous) = begin
    check_matrices(a)
    rows, columns = a.shape[end-1], a.shape[end]
    fits = factorisation == OF_SVD || (factorisation == OF_QR && rows >= columns)
    @expect fits && min(rows, columns) > 0 "$a has no such complement"
    per_matrix(a, [max(rows, columns), abs(rows - columns)])
end
@diffrule complement(a, factorisation) a begin
    if is_complex(a) || last(shape_of(y)) != 1
        # Forward mode, which sees no cotangent to refuse, gets NaN for these columns.
        return check_defined(NaN .* as_matrices(reduce_sum(dy, matrix_axes(y))), dy .!= 0, ARBITRARY_BASIS)
    end
    # A single real column is determined up to its sign.
    is_wide = shape_of(a)[end-1] < shape_of(a)[end]
    factors = qr(is_wide ? transpose_matrices(a) : a)
    q, r = getindex(factors, 0), getindex(factors, 1)
    da = negative.(matmul(y, transpose_matrices(chain_solve(r, matmul(transpose_matrices(q), dy), UPPER))))
    fails = are_dependent(r) .& (largest_entries(dy) .!= 0)
    check_defined(is_wide ? transpose_matrices(da) : da, fails, DEPENDENT_COLUMNS)
end
