# LU factors and their solutions. For a small real matrix, LAPACK takes longer to call than to work.

const SMALL_MATRIX = 8

is_small_real(a::Matrix) = eltype(a) === Float64 && size(a, 1) <= SMALL_MATRIX

"A pivot this small, against the largest element, may be nothing but rounding."
const DOUBTFUL_PIVOT = 1e-8

"Overwrite `a` by its LU factors, with LAPACK's choice of pivots, which are returned."
function factor_lu!(a::Matrix)
    is_small_real(a) || return LAPACK.getrf!(a; check=false)[2]
    n, original, doubtful = size(a, 1), copy(a), DOUBTFUL_PIVOT * maximum(abs, a; init=0.0)
    pivots = Vector{BLAS.BlasInt}(undef, n)
    for k in 1:n
        pivot = pivots[k] = foldl((best, i) -> abs(a[i, k]) > abs(a[best, k]) ? i : best, k:n)
        swap_rows!(a, k, pivot)
        # Whether such a matrix counts as singular depends on the order of operations.
        abs(a[k, k]) > doubtful || return LAPACK.getrf!(copyto!(a, original); check=false)[2]
        for i in k+1:n
            a[i, k] /= a[k, k]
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
