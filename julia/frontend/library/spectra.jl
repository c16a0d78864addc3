# Eigenvalues and singular values. The executor's factors give the derivatives, once they have the order and the signs of Julia's.

using LinearAlgebra: Eigen, GeneralizedEigen, SymTridiagonal, eigen!, eigvals!

const HasRealSpectrum = Union{SelfAdjointMatrix,SymTridiagonal{<:Float}}
const HasSpectrum = Union{DenseMatrix,LinearAlgebra.Tridiagonal{<:Inexact},Symmetric{<:ComplexFloat,<:StridedMatrix}}

"For each of the `wanted` numbers, the position of the nearest among the `given` that is not taken yet."
function matching_order(given::Vector, wanted::Vector)
    left = collect(eachindex(given))
    return Int[popat!(left, argmin(abs.(given[left] .- value))) for value in wanted]
end

"The factors that turn each of the `columns` into Julia's."
function agreeing_signs(columns, julias)
    overlaps = sum(conj.(stop_gradient(columns)) .* julias; dims=1)
    return ifelse.(overlaps .== 0, one(eltype(overlaps)), sign.(overlaps))
end

as_eltype(model, y) = eltype(model) <: Real ? real.(y) : y

"`values` in the order of Julia's."
in_order(julias, values) = following(julias, as_eltype(julias, values[by_julia(matching_order, values, julias)]))

function in_order(julias::Tuple, values, vectors)
    order = by_julia(matching_order, values, julias[1])
    columns = vectors[:, order]
    return following(julias[1], as_eltype(julias[1], values[order])), following(julias[2], as_eltype(julias[2], columns .* agreeing_signs(columns, julias[2])))
end

"A function that makes a matrix like `a` again from its `Matrix`. It picks Julia's method, and so the signs."
rebuilder(a::Symmetric) = Base.Fix2(symmetric, a.uplo)
rebuilder(a::Hermitian) = Base.Fix2(hermitian, a.uplo)
rebuilder(::SymTridiagonal) = x -> SymTridiagonal(LinearAlgebra.diag(x), LinearAlgebra.diag(x, 1))
rebuilder(a) = identity

"`f` of matrices that are made again by the `rebuilders`, with the fields of a factorisation as a tuple."
struct OnMatrices <: Function
    f::Function
    rebuilders::Tuple
    args::Tuple
    options::NamedTuple
end

function (on::OnMatrices)(matrices...)
    y = on.f(map((rebuild, x) -> rebuild(x), on.rebuilders, matrices)..., on.args...; on.options...)
    return y isa Factorization ? ntuple(i -> collect(getfield(y, i)), nfields(y)) : y
end

julias_result(f, matrices::Tuple, args::Tuple, options) =
    by_julia(OnMatrices(f, map(rebuilder, matrices), as_fixed(identity, args), values(options)), map(Matrix, matrices)...)

# LAPACK sets the phases by the last row if it reads the upper triangle, and else by the first.
hermitian_factors(matrix, like) = factors_of(:eigh, matrix, like isa Hermitian && like.uplo == 'U' ? Primitives.UPPER : Primitives.LOWER)

substitute(::Union{typeof(eigen),typeof(eigen!)}, a::HasRealSpectrum, part::Union{UnitRange,Real}...; options...) =
    Eigen(in_order(julias_result(eigen, (a,), part, options), hermitian_factors(Matrix(a), a)...)...)

function substitute(::Union{typeof(eigvals),typeof(eigvals!)}, a::HasRealSpectrum, part::Union{UnitRange,Real}...; options...)
    values = factors_of(:eigh, Matrix(a), Primitives.LOWER)[1]
    isempty(options) && !(part isa Tuple{Real,Real}) && return as_computed(values[get(part, 1, :)], eigvals, a, part...)
    return in_order(julias_result(eigvals, (a,), part, options), values)
end

"The complex matrix `a` has real eigenvalues only while it is Hermitian, which is a tie."
is_tied_to_reals(a, values) = eltype(a) <: Complex && eltype(values) <: Real && LinearAlgebra.ishermitian(Matrix(a))

function substitute(::Union{typeof(eigen),typeof(eigen!)}, a::HasSpectrum; options...)
    julias, (values, vectors) = julias_result(eigen, (a,), (), options), factors_of(:eig, Matrix(a))
    if is_tied_to_reals(a, julias[1])
        last_row = vectors[end:end, :]
        vectors = vectors .* conj.(sign.(ifelse.(stop_gradient(last_row) .== 0, one(eltype(vectors)), last_row)))
    end
    return Eigen(in_order(julias, values, vectors)...)
end

function substitute(::Union{typeof(eigvals),typeof(eigvals!)}, a::DenseMatrix; options...)
    julias = julias_result(eigvals, (a,), (), options)
    is_tied_to_reals(a, julias)
    return in_order(julias, factors_of(:eig, Matrix(a))[1])
end

"The eigenvalues and eigenvectors of `a` relative to the positive definite `b`."
function relative_factors(a, b)
    upper = cholesky(b).U
    values, vectors = hermitian_factors(upper' \ Matrix((upper' \ Matrix(a))'), a)
    return values, upper \ vectors
end

substitute(::Union{typeof(eigen),typeof(eigen!)}, a::SelfAdjointMatrix, b::SelfAdjointMatrix; options...) =
    GeneralizedEigen(in_order(julias_result(eigen, (a, b), (), options), relative_factors(a, b)...)...)

substitute(::Union{typeof(eigvals),typeof(eigvals!)}, a::SelfAdjointMatrix, b::SelfAdjointMatrix; options...) =
    in_order(julias_result(eigvals, (a, b), (), options), relative_factors(a, b)[1])

substitute(::Union{typeof(eigvals),typeof(eigvals!)}, a::DenseMatrix, b::DenseMatrix; options...) =
    in_order(julias_result(eigvals, (a, b), (), options), factors_of(:eig, b \ Matrix(a))[1])

function substitute(::typeof(LinearAlgebra.svd!), a::StridedMatrix{<:Inexact}; options...)
    julias_u, julias_s, julias_vt = julias_result(svd, (a,), (), options)
    isempty(a) && return LinearAlgebra.SVD(julias_u, julias_s, julias_vt)
    u, s, vt = factors_of(:svd, Matrix(a))
    signs = agreeing_signs(u, julias_u[:, eachindex(s)])
    u, vt = u .* signs, vt .* conj.(vec(signs))
    if size(julias_u) != size(u)
        u = completed(u, a, julias_u)
    elseif size(julias_vt) != size(vt)
        vt = completed(vt', a, julias_vt')'
    end
    return LinearAlgebra.SVD(following(julias_u, u), as_computed(s, copy, julias_s), following(julias_vt, vt))
end

"The singular vectors `thin` of `a`, with those that make them square."
function completed(thin, a, julias)
    rest = only(factors_of(:complement, Matrix(a), Primitives.OF_SVD))
    return [thin rest .* agreeing_signs(rest, julias[:, size(thin, 2)+1:end])]
end

substitute(::typeof(LinearAlgebra.svdvals!), a::Union{StridedMatrix{<:Inexact},LinearAlgebra.Bidiagonal{<:Float}}) =
    isempty(a) ? real(eltype(a))[] : as_computed(factors_of(:svd, Matrix(a))[2], svdvals, a)
