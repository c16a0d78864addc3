# Matrix products. The real ones are in `packed_products.jl` and `vector_products.jl`; BLAS does the rest.

"Below this many multiplications, a plain loop is quickest."
const SMALL_PRODUCT = 128

"One matrix of a batch. Strides are in bytes."
struct MatrixAt{T}
    at::Address
    rows::Int
    columns::Int
    row_stride::Int
    column_stride::Int
end

function MatrixAt{T}(view::View, origin::Address, index::Int) where {T}
    (; shape, strides) = view
    at = origin + offset_of(index, shape, strides, length(shape) - 2)
    return MatrixAt{T}(at, shape[end-1], shape[end], strides[end-1], strides[end])
end

transposed(m::MatrixAt{T}) where {T} = MatrixAt{T}(m.at, m.columns, m.rows, m.column_stride, m.row_stride)

@inline entry(m::MatrixAt, i::Int, j::Int) = m.at + i * m.row_stride + j * m.column_stride

"The distance between rows, in elements, if BLAS can read `m` by rows; otherwise 0."
function row_spacing(m::MatrixAt{T}) where {T}
    m.columns == 1 || m.column_stride == sizeof(T) || return 0
    m.rows == 1 && return max(m.columns, 1)
    spacing, misaligned = divrem(m.row_stride, sizeof(T))
    return misaligned == 0 && spacing >= m.columns ? spacing : 0
end

"Whether the kernels can take `m` as it lies: by rows or by columns, and a vector with no gaps."
is_readable(m::MatrixAt) = m.rows == 1 ? row_spacing(m) > 0 : m.columns == 1 ? row_spacing(transposed(m)) > 0 :
                           row_spacing(m) > 0 || row_spacing(transposed(m)) > 0
is_readable(view::View) = is_readable(MatrixAt{view.dtype}(view, Address(0), 0))::Bool

uses_kernels(dtype::DataType, multiplications::Int) = dtype <: Inexact && multiplications >= SMALL_PRODUCT

"BLAS is column-major, so it sees a row-major matrix as its transpose. Returns `(flag, spacing)`."
blas_transpose_of(m::MatrixAt) =
    row_spacing(m) > 0 ? (UInt8('N'), row_spacing(m)) : (UInt8('T'), row_spacing(transposed(m)))

for (T, gemm, gemv) in ((ComplexF32, :cgemm_, :cgemv_), (ComplexF64, :zgemm_, :zgemv_))
    Flag, Size = Ref{UInt8}, Ref{BLAS.BlasInt}
    @eval function matrix_times_matrix!(c::MatrixAt{$T}, a::MatrixAt{$T}, b::MatrixAt{$T})
        (a_flag, a_spacing), (b_flag, b_spacing) = blas_transpose_of(a), blas_transpose_of(b)
        ccall((BLAS.@blasfunc($gemm), BLAS.libblastrampoline), Cvoid,
            ($Flag, $Flag, $Size, $Size, $Size, Ref{$T}, Address, $Size, Address, $Size,
                Ref{$T}, Address, $Size, Clong, Clong),
            b_flag, a_flag, c.columns, c.rows, a.columns, 1, b.at, b_spacing, a.at, a_spacing,
            0, c.at, c.columns, 1, 1)
    end
    @eval function vector_times_matrix!(c::MatrixAt{$T}, a::MatrixAt{$T}, b::MatrixAt{$T})
        flag, spacing = blas_transpose_of(b)
        rows, columns = flag == UInt8('N') ? (b.columns, b.rows) : (b.rows, b.columns)
        ccall((BLAS.@blasfunc($gemv), BLAS.libblastrampoline), Cvoid,
            ($Flag, $Size, $Size, Ref{$T}, Address, $Size, Address, $Size,
                Ref{$T}, Address, $Size, Clong),
            flag, rows, columns, 1, b.at, spacing, a.at, row_spacing(transposed(a)), 0, c.at, 1, 1)
    end
end

@inline function inner_product(times, a::MatrixAt{T}, b::MatrixAt{T}, i::Int, j::Int) where {T}
    total = zero(T)
    for k in 0:a.columns-1
        total = numpy_add(total, times(load(T, entry(a, i, k)), load(T, entry(b, k, j))))
    end
    return total
end

function multiply_matrix!(c::MatrixAt{T}, a::MatrixAt{T}, b::MatrixAt{T}) where {T}
    if !(T <: Inexact && uses_kernels(T, c.rows * c.columns * a.columns))
        for i in 0:c.rows-1, j in 0:c.columns-1
            store!(entry(c, i, j), inner_product(*, a, b, i, j))
        end
    elseif c.rows == 1
        vector_times_matrix!(c, a, b)
    elseif c.columns == 1
        vector_times_matrix!(transposed(c), transposed(b), transposed(a))
    else
        matrix_times_matrix!(c, a, b)
    end
    return nothing
end

function holds_nan(::Type{T}, at::Address, count::Int) where {T}
    found = false
    @simd for i in 1:count
        found |= isnan(load(T, at, i))
    end
    return found
end

"Work out again each NaN in the product `c`, in case it was zero times something."
@noinline function redo_nans!(c::MatrixAt{T}, a::MatrixAt{T}, b::MatrixAt{T}) where {T}
    for i in 0:c.rows-1, j in 0:c.columns-1
        at = entry(c, i, j)
        isnan(load(T, at)) && store!(at, inner_product(chain_multiply, a, b, i, j))
    end
end

function chain_multiply_matrix!(c::MatrixAt{T}, a::MatrixAt{T}, b::MatrixAt{T}) where {T}
    multiply_matrix!(c, a, b)
    holds_nan(T, c.at, c.rows * c.columns) && redo_nans!(c, a, b)
    return nothing
end

@inline function each_product(f, routine::Routine, bases::Vector{Address}, ::Type{T}) where {T}
    (a, b), c = routine.inputs, routine.output::View
    matrix(view::View, index::Int) = MatrixAt{T}(view, address(bases, view), index)
    rows, columns = c.shape[end-1], c.shape[end]
    count = element_count(c) ÷ (rows * columns)
    # Threads take whole products if that shares the work evenly, unless BLAS would bring its own.
    multiplications = element_count(c) * last(a.shape)
    threads = !(T <: Float) ? 1 : min(rows, columns) > 1 ? threads_for_products(multiplications) : threads_for_vector(multiplications)
    runs = count % threads == 0 || count >= 8 * threads ? threads : 1
    share_out(runs) do run
        for index in count*run÷runs:count*(run+1)÷runs-1
            check_interrupt()
            f(matrix(c, index), matrix(a, index), matrix(b, index))
        end
    end
end

multiply_matrices(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T} =
    each_product(multiply_matrix!, routine, bases, T)
chain_multiply_matrices(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T} =
    each_product(chain_multiply_matrix!, routine, bases, T)
