# BLAS, in terms of products and broadcasting.

transposed(a, how::AbstractChar) = how == 'N' ? a : how == 'T' ? transpose(a) : adjoint(a)
triangle(a, uplo::AbstractChar, diagonal::AbstractChar='N') =
    uplo == 'U' ? (diagonal == 'U' ? UnitUpperTriangular(a) : UpperTriangular(a)) : diagonal == 'U' ? UnitLowerTriangular(a) : LowerTriangular(a)
symmetric(a, uplo::AbstractChar) = Symmetric(a, uplo == 'U' ? :U : :L)
hermitian(a, uplo::AbstractChar) = Hermitian(a, uplo == 'U' ? :U : :L)

"Write one triangle of `b` into `a`."
function set_triangle!(a, b, uplo::AbstractChar)
    rows, columns = axes(a, 1), axes(a, 2)'
    return a .= ifelse.(uplo == 'U' ? rows .<= columns : rows .>= columns, b, a)
end

"Every `stride`th element of `x`, `count` of them."
every(x, count::Integer, stride::Integer) = stride > 0 ? view(x, 1:stride:1+(count-1)*stride) : view(x, 1-(count-1)*stride:stride:1)

on_side!(c, side::AbstractChar, a, b, alpha, beta) = side == 'L' ? mul!(c, a, b, alpha, beta) : mul!(c, b, a, alpha, beta)

substitute(::typeof(BLAS.gemm!), ta, tb, alpha, a, b, beta, c) = mul!(c, transposed(a, ta), transposed(b, tb), alpha, beta)
substitute(::typeof(BLAS.gemv!), ta, alpha, a, x, beta, y) = mul!(y, transposed(a, ta), x, alpha, beta)
substitute(::typeof(BLAS.symm!), side, uplo, alpha, a, b, beta, c) = on_side!(c, side, symmetric(a, uplo), b, alpha, beta)
substitute(::typeof(BLAS.hemm!), side, uplo, alpha, a, b, beta, c) = on_side!(c, side, hermitian(a, uplo), b, alpha, beta)
substitute(::typeof(BLAS.symv!), uplo, alpha, a, x, beta, y) = mul!(y, symmetric(a, uplo), x, alpha, beta)
substitute(::typeof(BLAS.hemv!), uplo, alpha, a, x, beta, y) = mul!(y, hermitian(a, uplo), x, alpha, beta)

substitute(::typeof(BLAS.syrk!), uplo, how, alpha, a, beta, c) =
    set_triangle!(c, how == 'N' ? mul!(copy(c), a, transpose(a), alpha, beta) : mul!(copy(c), transpose(a), a, alpha, beta), uplo)
substitute(::typeof(BLAS.herk!), uplo, how, alpha, a, beta, c) =
    set_triangle!(c, how == 'N' ? mul!(copy(c), a, a', alpha, beta) : mul!(copy(c), a', a, alpha, beta), uplo)
substitute(::typeof(BLAS.ger!), alpha, x, y, a) = a .+= alpha .* x .* y'
substitute(::typeof(BLAS.geru!), alpha, x, y, a) = a .+= alpha .* x .* transpose(y)
substitute(::typeof(BLAS.syr!), uplo, alpha, x, a) = set_triangle!(a, a .+ alpha .* x .* transpose(x), uplo)
substitute(::typeof(BLAS.her!), uplo, alpha, x, a) = set_triangle!(a, a .+ alpha .* x .* x', uplo)

substitute(::typeof(BLAS.trmv!), uplo, how, diagonal, a, x) = x .= Matrix(transposed(triangle(a, uplo, diagonal), how)) * x
substitute(::typeof(BLAS.trsv!), uplo, how, diagonal, a, x) = x .= transposed(triangle(a, uplo, diagonal), how) \ x

function substitute(::typeof(BLAS.trmm!), side, uplo, how, diagonal, alpha, a, b)
    factor = Matrix(transposed(triangle(a, uplo, diagonal), how))
    return b .= alpha .* (side == 'L' ? factor * b : b * factor)
end

function substitute(::typeof(BLAS.trsm!), side, uplo, how, diagonal, alpha, a, b)
    factor = transposed(triangle(a, uplo, diagonal), how)
    return b .= alpha .* (side == 'L' ? factor \ b : adjoint(adjoint(factor) \ collect(b')))
end

const Strided = StridedArray{<:Inexact}

substitute(::typeof(BLAS.dot), x::Strided, y::Strided) = dot(x, y)
substitute(::typeof(BLAS.dotc), x::Strided, y::Strided) = dot(x, y)
substitute(::typeof(BLAS.dotu), x::Strided, y::Strided) = dot(conj.(x), y)
substitute(f::Union{typeof(BLAS.dot),typeof(BLAS.dotc),typeof(BLAS.dotu)}, n::Integer, x::Strided, dx::Integer, y::Strided, dy::Integer) =
    f(every(x, n, dx), every(y, n, dy))
substitute(::typeof(BLAS.nrm2), x::Strided) = norm(x)
substitute(::typeof(BLAS.asum), x::Strided) = eltype(x) <: Real ? sum(abs, x) : sum(z -> abs(real(z)) + abs(imag(z)), x)
substitute(::typeof(BLAS.iamax), x::Strided) = as_fixed(BLAS.iamax, x)
substitute(f::Union{typeof(BLAS.nrm2),typeof(BLAS.asum),typeof(BLAS.iamax)}, n::Integer, x::Strided, dx::Integer) = f(every(x, n, dx))
substitute(::typeof(BLAS.scal!), alpha::Number, x::Strided) = x .*= alpha
substitute(::typeof(BLAS.scal!), n::Integer, alpha::Number, x::Strided, dx::Integer) = (every(x, n, dx) .*= alpha; x)
substitute(::typeof(BLAS.blascopy!), n::Integer, x::Strided, dx::Integer, y::Strided, dy::Integer) = (every(y, n, dy) .= every(x, n, dx); y)
substitute(::typeof(BLAS.axpy!), n::Integer, alpha::Number, x::Strided, dx::Integer, y::Strided, dy::Integer) =
    (every(y, n, dy) .+= alpha .* every(x, n, dx); y)

# The generic ones return early for a factor of zero.
substitute(::Union{typeof(BLAS.axpy!),typeof(LinearAlgebra.axpy!)}, alpha::Number, x::Strided, y::Strided) = y .+= alpha .* reshape(x, size(y))
substitute(::Union{typeof(BLAS.axpby!),typeof(LinearAlgebra.axpby!)}, alpha::Number, x::Strided, beta::Number, y::Strided) =
    y .= alpha .* reshape(x, size(y)) .+ beta .* y
substitute(::typeof(LinearAlgebra.rmul!), x::Strided, factor::Inexact) = x .*= factor
substitute(::typeof(LinearAlgebra.lmul!), factor::Inexact, x::Strided) = x .*= factor
