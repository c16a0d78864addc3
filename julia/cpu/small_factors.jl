# LU factors and their solutions. For a small real matrix, LAPACK takes longer to call than to work.

const SMALL_MATRIX = 8

is_small_real(a::Matrix) = eltype(a) === Float64 && size(a, 1) <= SMALL_MATRIX

"Overwrite `a` by its LU factors, with LAPACK's choice of pivots, which are returned."
function factor_lu!(a::Matrix)
    is_small_real(a) || return LAPACK.getrf!(a; check=false)[2]
    n = size(a, 1)
    pivots = Vector{BLAS.BlasInt}(undef, n)
    for k in 1:n
        pivot = pivots[k] = foldl((best, i) -> abs(a[i, k]) > abs(a[best, k]) ? i : best, k:n)
        swap_rows!(a, k, pivot)
        a[k, k] == 0 && continue
        for i in k+1:n
            # By the reciprocal, as LAPACK does, so that the same matrices come out singular.
            a[i, k] = abs(a[k, k]) < floatmin(Float64) ? a[i, k] / a[k, k] : a[i, k] * inv(a[k, k])
        end
        for j in k+1:n, i in k+1:n
            a[i, j] -= a[i, k] * a[k, j]
        end
    end
    return pivots
end

swap_rows!(a::Matrix, i::Int, k::Int) = foreach(j -> (a[i, j], a[k, j]) = (a[k, j], a[i, j]), axes(a, 2))

"Overwrite `b` by the solution for the `LOWER` or `UPPER` triangle of `a`, which may have a `unit` diagonal."
function solve_triangle!(a::Matrix{T}, b::Matrix{T}, triangle::Int, unit::Bool=false) where {T}
    is_small_real(a) || return BLAS.trsm!('L', triangle_flag(triangle), 'N', unit ? 'U' : 'N', one(T), a, b)
    n = size(a, 1)
    for j in axes(b, 2), k in (triangle == LOWER ? (1:1:n) : (n:-1:1))
        unit || (b[k, j] /= a[k, k])
        for i in (triangle == LOWER ? (k+1:n) : (1:k-1))
            b[i, j] -= a[i, k] * b[k, j]
        end
    end
    return b
end

function solve_factored!(factors::Matrix, pivots::Vector, b::Matrix)
    is_small_real(factors) || return LAPACK.getrs!('N', factors, pivots, b)
    foreach(k -> swap_rows!(b, k, Int(pivots[k])), eachindex(pivots))
    return solve_triangle!(factors, solve_triangle!(factors, b, LOWER, true), UPPER)
end
