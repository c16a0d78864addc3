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

# Inside a captured loop each of these is one flat loop, which takes far fewer steps to stage than nested ones that are unrolled.

function staged_substitute(::typeof(set_triangle!), a, b, uplo::AbstractChar)
    height = size(a, 1)
    for at in 0:length(a)-1
        i, j = mod(at, height) + 1, at ÷ height + 1
        (uplo == 'U' ? i <= j : i >= j) && (a[i, j] = b[i, j])
    end
    return a
end

function staged_substitute(::Union{typeof(collect),Type{Matrix}}, a::Union{SelfAdjoint,Triangular,LinearAlgebra.AdjOrTransAbsMat})
    height, dense = size(a, 1), Matrix{eltype(a)}(undef, size(a))
    for at in 0:length(dense)-1
        dense[at+1] = a[mod(at, height)+1, at÷height+1]
    end
    return dense
end

# Whole-array statements, where Base has loops.
substitute(::typeof(LinearAlgebra.triu!), a::Matrix{<:Inexact}, k::Integer) = a .= ifelse.(axes(a, 1) .+ k .<= axes(a, 2)', a, zero(eltype(a)))
substitute(::typeof(LinearAlgebra.tril!), a::Matrix{<:Inexact}, k::Integer) = a .= ifelse.(axes(a, 1) .+ k .>= axes(a, 2)', a, zero(eltype(a)))

substitute(::typeof(LAPACK.lacpy!), b, a, uplo) = (part = view(b, axes(a)...); uplo in ('U', 'L') ? set_triangle!(part, a, uplo) : part .= a; b)

"Every `stride`th element of `x`, `count` of them."
every(x, count::Integer, stride::Integer) = stride > 0 ? view(x, 1:stride:1+(count-1)*stride) : view(x, 1-(count-1)*stride:stride:1)

"`mul!` into a new array. Its operands are copied too, since for some arrays it would call BLAS again."
multiplied(c, a, b, alpha, beta) = mul!(collect(c), collect(a), collect(b), alpha, beta)
multiply!(c, a, b, alpha, beta) = copyto!(c, multiplied(c, a, b, alpha, beta))
on_side!(c, side::AbstractChar, a, b, alpha, beta) = side == 'L' ? multiply!(c, a, b, alpha, beta) : multiply!(c, b, a, alpha, beta)

substitute(::typeof(BLAS.gemm!), ta, tb, alpha, a, b, beta, c) = multiply!(c, transposed(a, ta), transposed(b, tb), alpha, beta)
substitute(::typeof(BLAS.gemv!), ta, alpha, a, x, beta, y) = multiply!(y, transposed(a, ta), x, alpha, beta)
substitute(::typeof(BLAS.symm!), side, uplo, alpha, a, b, beta, c) = on_side!(c, side, symmetric(a, uplo), b, alpha, beta)
substitute(::typeof(BLAS.hemm!), side, uplo, alpha, a, b, beta, c) = on_side!(c, side, hermitian(a, uplo), b, alpha, beta)
substitute(::typeof(BLAS.symv!), uplo, alpha, a, x, beta, y) = multiply!(y, symmetric(a, uplo), x, alpha, beta)
substitute(::typeof(BLAS.hemv!), uplo, alpha, a, x, beta, y) = multiply!(y, hermitian(a, uplo), x, alpha, beta)

substitute(::typeof(BLAS.syrk!), uplo, how, alpha, a, beta, c) =
    set_triangle!(c, how == 'N' ? multiplied(c, a, transpose(a), alpha, beta) : multiplied(c, transpose(a), a, alpha, beta), uplo)
substitute(::typeof(BLAS.herk!), uplo, how, alpha, a, beta, c) =
    set_triangle!(c, how == 'N' ? multiplied(hermitian(c, uplo), a, a', alpha, beta) : multiplied(hermitian(c, uplo), a', a, alpha, beta), uplo)

function substitute(::typeof(BLAS.syr2k!), uplo, how, alpha, a, b, beta, c)
    left, right = transposed(a, how), transposed(b, how)
    return set_triangle!(c, multiplied(c, [left right], transpose([right left]), alpha, beta), uplo)
end

substitute(::typeof(BLAS.ger!), alpha, x, y, a) = multiply!(a, x, y', alpha, true)
substitute(::typeof(BLAS.geru!), alpha, x, y, a) = multiply!(a, x, transpose(y), alpha, true)
substitute(::typeof(BLAS.syr!), uplo, alpha, x, a) = set_triangle!(a, multiplied(a, x, transpose(x), alpha, true), uplo)
substitute(::typeof(BLAS.her!), uplo, alpha, x, a) = set_triangle!(a, multiplied(hermitian(a, uplo), x, x', alpha, true), uplo)

substitute(::typeof(BLAS.trmv!), uplo, how, diagonal, a, x) = x .= Matrix(transposed(triangle(a, uplo, diagonal), how)) * x
substitute(::typeof(BLAS.trsv!), uplo, how, diagonal, a, x) = LAPACK.trtrs!(uplo, how, diagonal, a, x)

function substitute(::typeof(BLAS.trmm!), side, uplo, how, diagonal, alpha, a, b)
    factor = Matrix(transposed(triangle(a, uplo, diagonal), how))
    return b .= alpha .* (side == 'L' ? factor * b : b * factor)
end

function substitute(::typeof(BLAS.trsm!), side, uplo, how, diagonal, alpha, a, b)
    factor = transposed(triangle(Matrix(a), uplo, diagonal), how)
    return b .= alpha .* (side == 'L' ? factor \ collect(b) : adjoint(adjoint(factor) \ collect(b')))
end

const Strided = StridedArray{<:Inexact}

substitute(::Union{typeof(BLAS.dot),typeof(BLAS.dotc)}, x::Strided, y::Strided) = dot(collect(x), collect(y))
substitute(::typeof(BLAS.dotu), x::Strided, y::Strided) = dot(conj.(x), y)
substitute(f::Union{typeof(BLAS.dot),typeof(BLAS.dotc),typeof(BLAS.dotu)}, n::Integer, x::Strided, dx::Integer, y::Strided, dy::Integer) =
    f(every(x, n, dx), every(y, n, dy))
substitute(::typeof(BLAS.nrm2), x::Strided) = norm(x)
substitute(::typeof(BLAS.asum), x::Strided) = eltype(x) <: Real ? sum(abs, x) : sum(z -> abs(real(z)) + abs(imag(z)), x)
substitute(::typeof(BLAS.iamax), x::Strided) = by_julia(BLAS.iamax, collect(x))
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
