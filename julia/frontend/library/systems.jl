# Linear systems, inverses and determinants of matrices. Julia computes each on the plain values, so values and errors are its own.

const DenseMatrix = Union{StridedMatrix{<:Inexact},Adjoint{<:Inexact,<:StridedMatrix},Transpose{<:Inexact,<:StridedMatrix},SubArray{<:Inexact,2}}
const SelfAdjointMatrix = Union{Symmetric{<:Float,<:StridedMatrix},Hermitian{<:Inexact,<:StridedMatrix}}

runs_again(context::Context) = context isa Path || context.replayed

"Where Julia throws, a factorisation gives NaN, so a program that runs on other values has to stop."
function guard_success(context::Context, x::Traced, operands::Traced...)
    runs_again(context) || return x
    has_nan(y::Traced) = Primitives.reduce_max(flat(y .!= y), [0])
    all(y -> prod(shape_of(y)) > 0, (x, operands...)) && guard_against(foldl((a, y) -> a .& (~).(has_nan(y)), operands; init=has_nan(x)))
    return x
end

structure_of(T) = T <: Union{LowerTriangular,UnitLowerTriangular,Diagonal} ? Primitives.LOWER : T <: Triangular ? Primitives.UPPER : Primitives.GENERAL

"By QR: the least-squares solution of a tall system, or the smallest solution of a wide one."
function least_squares(a::Traced, b::Traced, is_replayed::Bool)
    is_tall = shape_of(a)[1] > shape_of(a)[2]
    q, r = IR.elements_of(Primitives.qr(is_tall ? a : adjoint_of(a)))
    # Where the rank drops, Julia finds another solution.
    if is_replayed && prod(shape_of(r)) > 0
        sizes = abs.(stop_gradient(r))
        guard_against(Primitives.on_diagonal(r) .& (sizes .<= shape_of(r)[1] * Primitives.rounding_of(r) .* Primitives.largest_entries(sizes)))
    end
    return is_tall ? Primitives.solve(r, Primitives.matmul(adjoint_of(q), b), Primitives.UPPER) :
           Primitives.matmul(q, Primitives.solve(adjoint_of(r), b, Primitives.LOWER))
end

function solution(context::Context, structure::Int, a::Traced, b::Traced)
    a, b = as_matrices(a, b)
    return guard_success(context, allequal(shape_of(a)) ? Primitives.solve(a, b, structure) : least_squares(a, b, runs_again(context)), a, b)
end

"`a \\ b` for a matrix that does not have full rank."
function smallest_solution(a, b)
    is_differentiated(a) && cannot_differentiate(
        "The matrix of this least-squares problem does not have full rank, so the solution has no derivative. " *
        "Drop the dependent columns, or regularise: `(a'a + λ * I) \\ (a'b)`.")
    return as_fixed(pinv, Matrix(a)) * b
end

add_rule((\,), Tuple{AbstractMatrix{<:Element},NumberArray}; serves=:both) do context, call
    a, structure = call[2], structure_of(type_of(call[2]))
    type_of(a) <: Diagonal && return DECLINED
    is_sparse(type_of(a)) && return divide_by_sparse(context, a, call[3])
    if context isa Tape && are_whole(call[2:3]) && !allequal(size(plain(a)))
        matrix = float(collect(plain(a)))
        all(isfinite, matrix) && rank(qr(matrix, ColumnNorm())) < minimum(size(matrix)) && return dispatch(context, Any[smallest_solution, a, call[3]])
    end
    return on_whole_arrays((x, y) -> solution(context, structure, x, y), context, call, call[2:3])
end

# Base would look for diagonals of zeros first.
substitute(::typeof(\), a::LinearAlgebra.Tridiagonal{<:Inexact}, b::NumberArray) = LinearAlgebra.lu(a) \ b

identity_like(a::Traced) = Primitives.cast(band(a.builder, shape_of(a)[1], 0, 0), dtype_of(a))

add_rule((inv,), Tuple{DenseMatrix}; serves=:both) do context, call
    return on_whole_arrays(a -> solution(context, Primitives.GENERAL, a, identity_like(a)), context, call, call[2:2])
end

substitute(::typeof(inv), a::Symmetric{<:Inexact,<:StridedMatrix}) = symmetric(inv(Matrix(a)), a.uplo)
substitute(::typeof(inv), a::Hermitian{<:Inexact,<:StridedMatrix}) = hermitian(inv(Matrix(a)), a.uplo)

add_rule((context, call) -> on_whole_arrays(Primitives.det, context, call, call[2:2]), (det,), Tuple{Union{DenseMatrix,SelfAdjointMatrix}}; serves=:both)

log_magnitude(a) = logabsdet(a)[1]
phase(a) = logabsdet(a)[2]
substitute(::typeof(logabsdet), a::Union{DenseMatrix,SelfAdjointMatrix}) = (log_magnitude(a), phase(a))

add_rule((log_magnitude, phase); serves=:both) do context, call
    are_whole(call[2:2]) || return dispatch(context, Any[call[1], interpret(context, Any[collect, call[2]])])
    part = Int(call[1] === log_magnitude)
    return on_whole_arrays(a -> Primitives.getindex(Primitives.slogdet(a), part), context, call, call[2:2])
end

substitute(::typeof(LinearAlgebra.logdet), a::Symmetric{<:Float,<:StridedMatrix}) = log_magnitude(a) + log(phase(a))
substitute(::typeof(LinearAlgebra.logdet), a::Hermitian{<:Inexact,<:StridedMatrix}) = log_magnitude(a) + real(log(phase(a)))

substitute(::typeof(LAPACK.trtrs!), uplo, how, diagonal, a, b) = copyto!(b, triangle(Matrix(transposed(a, how)), flipped(uplo, how), diagonal) \ collect(b))
substitute(::typeof(LAPACK.trtri!), uplo, diagonal, a) = set_triangle!(a, kept_diagonal(a, triangle(Matrix(a), uplo, diagonal) \ identity_for(a), diagonal), uplo)

flipped(uplo::AbstractChar, how::AbstractChar) = (uplo == 'U') == (how == 'N') ? 'U' : 'L'
kept_diagonal(old, new, diagonal::AbstractChar) = diagonal == 'U' ? ifelse.(axes(old, 1) .== axes(old, 2)', old, new) : new
identity_for(a) = Matrix{eltype(a)}(LinearAlgebra.I, size(a, 1), size(a, 1))

# One guard, where Base would have one for each element.
substitute(::typeof(LinearAlgebra.issymmetric), a::DenseMatrix) = size(a, 1) == size(a, 2) && all(a .== transpose(a))
substitute(::typeof(LinearAlgebra.ishermitian), a::DenseMatrix) = size(a, 1) == size(a, 2) && all(a .== a')

"The most unknowns of a matrix equation, which is differentiated as one dense system."
const MAX_UNKNOWNS = 4096

function substitute(::typeof(LinearAlgebra.sylvester), a::DenseMatrix, b::DenseMatrix, c::DenseMatrix)
    value = as_model(LinearAlgebra.sylvester, a, b, c)
    length(c) <= MAX_UNKNOWNS || cannot_differentiate("A matrix equation with more than $MAX_UNKNOWNS unknowns needs a rule. Give its function one with @diffrule.")
    return with_derivatives(value, reshape((kron(identity_for(b), a) + kron(transpose(b), identity_for(a))) \ -vec(collect(c)), size(c)))
end

substitute(::typeof(LinearAlgebra.lyap), a::DenseMatrix, c::DenseMatrix) = LinearAlgebra.sylvester(a, a', c)
