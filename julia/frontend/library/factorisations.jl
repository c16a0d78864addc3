# LU and Cholesky factorisations, and division by any factorisation.

using LinearAlgebra: AdjointFactorization, Factorization, LU, NoPivot, QRCompactWY, QRPivoted, TransposeFactorization, ldiv!

"The packed LU factors of `a`, in which step `k` first swaps row `k` with row `pivots[k]`. A pivot of zero divides nothing."
function eliminated(a::Traced, pivots::Traced)
    (height, width), steps = shape_of(a), only(shape_of(pivots))
    types = IRType[a.type, ArrayType(Int64, Int[]), ArrayType(Int64, Int[])]
    step = Passes.subprogram(types, a.builder.source) do builder, (x, k, p)
        rows, columns = Primitives.as_columns(Primitives.iota(builder, height)), Primitives.as_rows(Primitives.iota(builder, width))
        row(i::Traced) = Primitives.column_sums(ifelse.(rows .== i, x, 0))
        top = row(p)
        swapped = ifelse.(rows .== k, top, ifelse.(rows .== p, row(k), x))
        column(y::Traced) = Primitives.as_columns(Primitives.reduce_sum(ifelse.(columns .== k, y, 0), [1]))
        factors = column(swapped) ./ ifelse.(column(top) .== 0, 1, column(top))
        [ifelse.((rows .<= k) .| (columns .< k), swapped, ifelse.(columns .== k, factors, swapped .- factors .* top))]
    end
    return only(Control.scan(a.builder, [a, Primitives.iota(a.builder, steps), pivots], Control.ScanParams(step, 1, 2, steps, false)))
end

"Write `factors`, which Julia has computed from `a` with these `pivots`, into `a`."
set_factors!(a, factors, pivots) = copyto!(a, factors)

add_rule((set_factors!,)) do tape, (_, a, factors, pivots)
    y = eliminated(traced(tape, a), traced(tape, pivots) .- 1)
    # Beside a pivot of zero the rows below it jump.
    rows, columns = Primitives.as_columns(Primitives.iota(y.builder, shape_of(y)[1])), Primitives.iota(y.builder, shape_of(y)[2])
    jumps = (rows .== columns) .& (rows .< shape_of(y)[1] - 1) .& (stop_gradient(y) .== 0)
    checked = has_gradient(node_on(tape, y)) ? Primitives.check_defined(y, jumps, Primitives.DEPENDENT_COLUMNS) : y
    return interpret(tape, Any[copyto!, a, tracked(tape, copy(factors), checked)])
end

checked_lu(a) = LAPACK.getrf!(copy(a))
unchecked_lu(a) = LAPACK.getrf!(copy(a); check=false)

function substitute(::typeof(LAPACK.getrf!), a::AbstractMatrix, given=nothing; check::Bool=true)
    matrix = Matrix(a)
    factors, pivots, info = by_julia(check ? checked_lu : unchecked_lu, matrix)
    given === nothing || (pivots = copyto!(given, pivots))
    isempty(a) || set_factors!(a, factors, pivots)
    note_origin(a, pivots, matrix)
    # A replayed program finds this out without calling Julia.
    is_regular = size(a, 1) == size(a, 2) && log_magnitude(stop_gradient(matrix)) > -Inf
    return a, pivots, is_regular && as_model(iszero, info) ? 0 : info
end

staged_substitute(::typeof(LinearAlgebra.lu!), a::StridedMatrix{<:Inexact}; options...) = LinearAlgebra.generic_lufact!(a; options...)

function substitute(::typeof(LAPACK.getrs!), how, factors, pivots, b)
    a = origin(factors, pivots)
    # With a pivot of zero LAPACK gives infinities, where `\` would throw.
    a === nothing || as_model(x -> any(iszero, LinearAlgebra.diag(x)), factors) || return copyto!(b, transposed(a, how) \ collect(b))
    size(b, 1) == LinearAlgebra.checksquare(factors) || throw(DimensionMismatch("B has leading dimension $(size(b, 1)), but needs $(size(factors, 1))"))
    lower, upper = transposed(UnitLowerTriangular(factors), how), transposed(UpperTriangular(factors), how)
    order = LinearAlgebra.ipiv2perm(pivots, size(b, 1))
    how == 'N' ? copyto!(b, upper \ (lower \ b[order, :])) : (b[order, :] = lower \ (upper \ collect(b)))
    return b
end

substitute(::typeof(LAPACK.getri!), factors, pivots) = copyto!(factors, LAPACK.getrs!('N', factors, pivots, identity_for(factors)))

function substitute(::typeof(LAPACK.gesv!), a, b)
    f = LinearAlgebra.lu!(a)
    return LAPACK.getrs!('N', a, f.ipiv, b), a, f.ipiv
end

const DenseLU = LU{<:Inexact,<:StridedMatrix}

unfactored(f::DenseLU) = (a = origin(f.factors, f.ipiv); a === nothing ? Matrix(f) : a)

substitute(::typeof(inv), f::DenseLU) = (LinearAlgebra.checknonsingular(f.info); LAPACK.getrs!('N', f.factors, f.ipiv, identity_for(f.factors)))

# Julia's own gives a constant for a singular matrix.
substitute(::typeof(det), f::DenseLU) = det(unfactored(f))
substitute(::typeof(logabsdet), f::DenseLU) = logabsdet(unfactored(f))

# On a matrix that happens to be symmetric or triangular, Base would read only a part of it.
substitute(::typeof(LinearAlgebra.factorize), a::StridedMatrix{<:Inexact}) = size(a, 1) == size(a, 2) ? LinearAlgebra.lu(a) : qr(a, ColumnNorm())
substitute(::typeof(LinearAlgebra._factorize), a::LinearAlgebra.HermOrSym{<:Inexact,<:StridedMatrix}; check::Bool=true) = LinearAlgebra.lu(Matrix(a); check)

# Cholesky

"The lower factor of the positive definite matrix `a`."
lower_factor(a::Matrix) = Matrix(cholesky(Hermitian(a, :L)).L)

add_rule((lower_factor,); serves=:both) do context, call
    return on_whole_arrays(a -> guard_success(context, Primitives.cholesky(a), a), context, call, call[2:2])
end

"What LAPACK says of `a`: 0 if it is positive definite. A program stops by itself where it is not."
definiteness(a::Matrix) = LAPACK.potrf!('L', copy(a))[2]

add_rule((definiteness,); serves=:both) do context, call
    info = context isa Path ? 0 : natively(context, call)
    info == 0 || guard_all!(context, call)
    return info
end

function substitute(::typeof(LAPACK.potrf!), uplo::AbstractChar, a::AbstractMatrix)
    whole = Matrix(hermitian(a, uplo))
    info = definiteness(whole)
    info == 0 || return (copyto!(a, as_fixed(b -> LAPACK.potrf!(uplo, copy(b))[1], a)), info)
    factor = lower_factor(whole)
    return (set_triangle!(a, uplo == 'U' ? factor' : factor, uplo), 0)
end

# That the matrix is Hermitian is a condition, and no tie.
function substitute(::typeof(LinearAlgebra.cholesky!), a::StridedMatrix{<:Inexact}, ::NoPivot=NoPivot(); check::Bool=true)
    LinearAlgebra.checksquare(a)
    LinearAlgebra.ishermitian(stop_gradient(Matrix(a))) && return LinearAlgebra.cholesky!(Hermitian(a), NoPivot(); check)
    return check ? throw(LinearAlgebra.PosDefException(-1)) : LinearAlgebra.Cholesky(a, 'U', -1)
end

substitute(::typeof(LAPACK.potrs!), uplo::AbstractChar, a::AbstractMatrix, b::AbstractVecOrMat) =
    LAPACK.trtrs!(uplo, uplo == 'U' ? 'N' : 'C', 'N', a, LAPACK.trtrs!(uplo, uplo == 'U' ? 'C' : 'N', 'N', a, b))

substitute(::typeof(LAPACK.potri!), uplo::AbstractChar, a::AbstractMatrix) = set_triangle!(a, LAPACK.potrs!(uplo, a, identity_for(a)), uplo)

# Division by a factorisation

"The type `T` of a factorisation, without any adjoint or transpose."
unwrapped(T::Type) = T <: Union{AdjointFactorization,TransposeFactorization} ? fieldtype(T, 1) : T

"These divide by foreign calls that have no model."
const ForeignFactorisation = Union{LinearAlgebra.BunchKaufman,LinearAlgebra.Hessenberg,LinearAlgebra.LQ}

by_parts(f, b) = complex.(f \ real.(b), f \ imag.(b))
by_inverse(f, b) = (f \ Matrix{eltype(f)}(LinearAlgebra.I, size(f, 1), size(f, 1))) * b

"The function that computes `f \\ b` in place of Julia's method, or `nothing`."
function division_by(f)
    T = type_of(f)
    is_sparse(unwrapped(T)) && return nameof(unwrapped(T)) in (:UmfpackLU, :Factor) ? by_sparse_factors : by_inverse
    return unwrapped(T) <: ForeignFactorisation ? by_inverse : T <: QRPivoted{<:Inexact} ? by_pivoted_qr : nothing
end

add_rule((\,), Tuple{Factorization,NumberArray}; serves=:both) do context, (_, f, b)
    # Julia would reinterpret the complex numbers.
    eltype(type_of(f)) <: Real && eltype(type_of(b)) <: Complex && return dispatch(context, Any[by_parts, f, b])
    divide = type_of(f) <: QRCompactWY ? by_qr : division_by(f)
    return divide === nothing ? DECLINED : dispatch(context, Any[divide, f, b])
end

divide_into!(y, f, b) = (x = f \ b; size(y) == size(x) || throw(DimensionMismatch()); copyto!(y, x))

function divide_in_place!(f, b)
    x = f \ b[1:size(f, 1), :]
    f isa QRPivoted && size(f, 1) > size(f, 2) && LinearAlgebra.lmul!(f.Q', b)
    b[1:size(f, 2), :] = x
    return b
end

add_rule((ldiv!,), Tuple{Factorization,NumberArray}; serves=:both) do context, (_, f, b)
    return division_by(f) === nothing ? DECLINED : dispatch(context, Any[divide_in_place!, f, b])
end

add_rule((ldiv!,), Tuple{NumberArray,Factorization,NumberArray}; serves=:both) do context, (_, y, f, b)
    return is_sparse(unwrapped(type_of(f))) ? dispatch(context, Any[divide_into!, y, f, b]) : DECLINED
end

divided_on_right(b, f) = copy((f' \ copy(b'))')

add_rule((/,), Tuple{AbstractMatrix{<:Element},Factorization}; serves=:both) do context, (_, b, f)
    return eltype(type_of(f)) <: Real && eltype(type_of(b)) <: Complex ? dispatch(context, Any[divided_on_right, b, f]) : DECLINED
end
