# Linear systems, determinants and factorisations. Julia factorises the plain matrix, so values and errors are its own.

const DenseMatrix = Union{StridedMatrix{<:Inexact},Adjoint{<:Inexact,<:StridedMatrix},Transpose{<:Inexact,<:StridedMatrix},SubArray{<:Inexact,2}}
const SelfAdjointMatrix = Union{Symmetric{<:Float,<:StridedMatrix},Hermitian{<:Inexact,<:StridedMatrix}}

"Where Julia throws, a factorisation gives NaN, so a program that runs on other values has to stop."
function guard_success(context::Context, x::Traced, operands::Traced...)
    context isa Tape && !context.replayed && return x
    has_nan(y::Traced) = Primitives.reduce_max(flat(y .!= y), [0])
    all(y -> prod(shape_of(y)) > 0, (x, operands...)) && guard_against(foldl((a, y) -> a .& (~).(has_nan(y)), operands; init=has_nan(x)))
    return x
end

structure_of(T) = T <: Union{LowerTriangular,UnitLowerTriangular,Diagonal} ? Primitives.LOWER : T <: Triangular ? Primitives.UPPER : Primitives.GENERAL

"By QR: the least-squares solution of a tall system, or the smallest solution of a wide one."
function least_squares(a::Traced, b::Traced)
    is_tall = shape_of(a)[1] > shape_of(a)[2]
    q, r = IR.elements_of(Primitives.qr(is_tall ? a : adjoint_of(a)))
    return is_tall ? Primitives.solve(r, Primitives.matmul(adjoint_of(q), b), Primitives.UPPER) :
           Primitives.matmul(q, Primitives.solve(adjoint_of(r), b, Primitives.LOWER))
end

function solution(context::Context, structure::Int, a::Traced, b::Traced)
    a, b = as_matrices(a, b)
    return guard_success(context, allequal(shape_of(a)) ? Primitives.solve(a, b, structure) : least_squares(a, b), a, b)
end

add_rule((\,), Tuple{AbstractMatrix{<:Element},NumberArray}; serves=:both) do context, call
    a, structure = call[2], structure_of(type_of(call[2]))
    type_of(a) <: Diagonal && return DECLINED
    if context isa Tape && are_whole(call[2:3]) && !allequal(size(plain(a)))
        matrix = float(collect(plain(a)))
        if all(isfinite, matrix) && rank(qr(matrix, ColumnNorm())) < minimum(size(matrix))
            any(has_gradient, nodes_in(context, Any[a])) && refuse(
                "The matrix of this least-squares problem does not have full rank, so the solution has no derivative. " *
                "Drop the dependent columns, or regularise: `(a'a + λ * I) \\ (a'b)`.")
            return dispatch(context, Any[*, interpret(context, Any[as_fixed, pinv, a]), call[3]])
        end
    end
    return on_whole_arrays((x, y) -> solution(context, structure, x, y), context, call, call[2:3])
end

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
    part = Int(call[1] === log_magnitude)
    return on_whole_arrays(a -> Primitives.getindex(Primitives.slogdet(a), part), context, call, call[2:2])
end

"The lower factor of the positive definite matrix whose lower triangle is that of `a`."
lower_factor(a::Matrix) = Matrix(cholesky(Hermitian(a, :L)).L)

add_rule((lower_factor,); serves=:both) do context, call
    return on_whole_arrays(a -> guard_success(context, Primitives.cholesky(a), a), context, call, call[2:2])
end

"What LAPACK says of the lower triangle of `a`: 0 if it is positive definite. A program stops by itself where it is not."
definiteness(a::Matrix) = LAPACK.potrf!('L', copy(a))[2]

add_rule((definiteness,); serves=:both) do context, call
    info = context isa Path ? 0 : natively(context, call)
    info == 0 || foreach(node -> guard!(context, node), nodes_in(context, call))
    return info
end

function substitute(::typeof(LAPACK.potrf!), uplo::AbstractChar, a::AbstractMatrix)
    lower = uplo == 'U' ? Matrix(a') : Matrix(a)
    info = definiteness(lower)
    info == 0 || return (copyto!(a, as_fixed(b -> LAPACK.potrf!(uplo, copy(b))[1], a)), info)
    factor = lower_factor(lower)
    return (set_triangle!(a, uplo == 'U' ? factor' : factor, uplo), 0)
end

function substitute(::typeof(LAPACK.potrs!), uplo::AbstractChar, a::AbstractMatrix, b::AbstractVecOrMat)
    upper = UpperTriangular(uplo == 'U' ? Matrix(a) : Matrix(a'))
    return b .= upper \ (upper' \ b)
end

substitute(::typeof(LAPACK.lacpy!), b, a, uplo) =
    (part = view(b, axes(a)...); uplo in ('U', 'L') ? set_triangle!(part, a, uplo) : part .= a; b)

substitute(::typeof(LAPACK.trtrs!), uplo, how, diagonal, a, b) = b .= transposed(triangle(Matrix(a), uplo, diagonal), how) \ b

# One guard, where Base would have one for each element.
substitute(::typeof(LinearAlgebra.issymmetric), a::DenseMatrix) = size(a, 1) == size(a, 2) && all(a .== transpose(a))
substitute(::typeof(LinearAlgebra.ishermitian), a::DenseMatrix) = size(a, 1) == size(a, 2) && all(a .== a')

# On a matrix that happens to be symmetric or triangular, Base would read only a part of it.
substitute(::typeof(LinearAlgebra.factorize), a::StridedMatrix{<:Inexact}) = size(a, 1) == size(a, 2) ? LinearAlgebra.lu(a) : qr(a, ColumnNorm())

"The parts of the factorisation `op` of `a`, from the executor."
factors_of(op::Symbol, a, params...) = error("only a trace calls this")

add_rule((factors_of,); serves=:all) do context, call
    context isa Path && cannot_stage()
    op, params = call[2]::Symbol, call[4:end]
    nodes = computed((builder, xs) -> IR.elements_of(emit(builder, op, xs, params)), [node_of(call[3])])
    return tuple_of(context, Any[value_of(node, false) for node in nodes])
end

"The factors that turn the `columns` of the executor, from which the gradient follows, into Julia's."
agreeing_signs(columns, julias) = as_model(x -> (overlaps = sum(conj.(x) .* julias; dims=1); ifelse.(iszero.(overlaps), one.(overlaps), sign.(overlaps))), columns)

function substitute(::typeof(eigen), a::SelfAdjointMatrix)
    julias = as_model(eigen, a)
    values, vectors = factors_of(:eigh, Matrix(a), Primitives.LOWER)
    return LinearAlgebra.Eigen(values, vectors .* agreeing_signs(vectors, julias.vectors))
end

substitute(::typeof(eigvals), a::SelfAdjointMatrix) = as_computed(factors_of(:eigh, Matrix(a), Primitives.LOWER)[1], eigvals, a)

function substitute(::typeof(svd), a::DenseMatrix)
    julias = as_model(svd, a)
    u, s, vt = factors_of(:svd, Matrix(a))
    signs = agreeing_signs(u, julias.U)
    return LinearAlgebra.SVD(u .* signs, s, vt .* conj.(vec(signs)))
end

substitute(::typeof(svdvals), a::DenseMatrix) = as_computed(factors_of(:svd, Matrix(a))[2], svdvals, a)

function substitute(::typeof(eigvals), a::StridedMatrix{<:Inexact})
    julias, values = as_model(eigvals, a), factors_of(:eig, Matrix(a))[1]
    order = as_model(v -> matching_order(v, julias), values)
    return eltype(julias) <: Real ? real.(values[order]) : values[order]
end

"For each of the `wanted` numbers, the position of the nearest among the `given` that is not taken yet."
function matching_order(given::Vector, wanted::Vector)
    left = collect(eachindex(given))
    return Int[popat!(left, argmin(abs.(given[left] .- value))) for value in wanted]
end

"The coefficients of the Padé approximant of degree 13 to the exponential, which is exact to rounding up to a norm of 5."
const PADE = ntuple(k -> Float64(factorial(big(27 - k)) * factorial(13) // (factorial(big(26)) * factorial(k - 1) * factorial(14 - k))), 14)

function substitute(::typeof(LinearAlgebra.exp!), a::StridedMatrix{T}) where {T<:Inexact}
    n = LinearAlgebra.checksquare(a)
    n == 0 && return a
    squarings = ceil(Int, log2(max(maximum(sum(abs, stop_gradient(a); dims=1)) / 5, 1)))
    x = a ./ real(T)(2)^squarings
    square, unit = x * x, Matrix{T}(LinearAlgebra.I, n, n)
    even, odd = real(T)(PADE[13]) .* unit, real(T)(PADE[14]) .* unit
    for k in (11, 9, 7, 5, 3, 1)
        even, odd = square * even .+ real(T)(PADE[k]) .* unit, square * odd .+ real(T)(PADE[k+1]) .* unit
    end
    odd = x * odd
    y = (even .- odd) \ (even .+ odd)
    for _ in 1:squarings
        y = y * y
    end
    return y
end
