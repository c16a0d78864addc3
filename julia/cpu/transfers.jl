# Moving a two-dimensional tile between strided memory and a kernel's contiguous blocks.
# Copies, accumulation into slices and reductions are all transfers: a reduction has a stride of 0.

"The start of a tile and its strides in bytes."
struct Tile
    at::Address
    row::Int
    column::Int
end

"`Transfer{F,To,From}()(...)` does `to[i, j] = f(to[i, j], from[i, j])`."
struct Transfer{F,To,From} end

@inline replace_with(old, new) = new

const COMBINERS = Dict{Symbol,Function}(
    :set => replace_with, :add => numpy_add, :maximum => numpy_maximum, :minimum => numpy_minimum)

transfer_for(combine::Symbol, to::DataType, from::DataType) = Transfer{typeof(COMBINERS[combine]),to,from}()

"Rows shorter than this are not worth the set-up of a vectorised loop."
const SHORT_ROW = 16

macro never_vectorise()
    return Expr(:loopinfo, (Symbol("llvm.loop.vectorize.width"), 1))
end

function (::Transfer{F,To,From})(to::Tile, from::Tile, rows::Int, columns::Int) where {F,To,From}
    f = F.instance
    @inline merge!(target::Address, value) = store!(target, f(load(To, target), To(value)))
    contiguous = from.column == sizeof(From) && columns >= SHORT_ROW
    for i in 0:rows-1
        target, source = to.at + i * to.row, from.at + i * from.row
        if f !== replace_with && to.column == 0
            merge!(target, contiguous ? fold_block(f, From, source, columns) :
                           fold_strided(f, From, source, from.column, columns))
        elseif contiguous && to.column == sizeof(To)
            @simd ivdep for j in 1:columns
                store!(target, f(load(To, target, j), To(load(From, source, j))), j)
            end
        elseif from.column == 0 && to.column == sizeof(To) && columns >= SHORT_ROW
            value = To(load(From, source))
            @simd ivdep for j in 1:columns
                store!(target, f(load(To, target, j), value), j)
            end
        else
            for j in 0:columns-1
                merge!(target + j * to.column, load(From, source + j * from.column))
                @never_vectorise
            end
        end
    end
    return nothing
end

@inline function fold_strided(f, ::Type{T}, at::Address, stride::Int, count::Int) where {T}
    total = load(T, at)
    for j in 1:count-1
        total = f(total, load(T, at + j * stride))
    end
    return total
end

@inline function fold_block(f, ::Type{T}, at::Address, count::Int) where {T}
    # From the first element again, not the second, so that a full block leaves no remainder.
    total = f === numpy_add ? zero(T) : load(T, at)
    @simd for j in 1:count
        total = f(total, load(T, at, j))
    end
    return total
end

"Floats as integers in the same order, and back."
@inline flip_negatives(bits::I) where {I<:Signed} = bits ⊻ ((bits >> (8 * sizeof(I) - 1)) & typemax(I))

# LLVM does not vectorise a float maximum that propagates NaN, but it does an integer one.
@inline function fold_block(
    f::Union{typeof(numpy_maximum),typeof(numpy_minimum)}, ::Type{T}, at::Address, count::Int,
) where {T<:Float}
    best, nans = flip_negatives(signed_bits(load(T, at))), zero(Base.inttype(T))
    @simd for j in 1:count
        value = load(T, at, j)
        best = f(best, flip_negatives(signed_bits(value)))
        nans += isnan(value)
    end
    return nans > 0 ? T(NaN) : reinterpret(T, flip_negatives(best))
end

const TRANSFERS = CallTable(Any[
    transfer_for(:add, Float64, Float32),
    (transfer_for(combine, dtype, dtype) for combine in keys(COMBINERS) for dtype in COMMON_DTYPES)...,
])

transfer_code(combine::Symbol, to::DataType, from::DataType) =
    code_of(TRANSFERS, transfer_for(combine, to, from))

@eval call_transfer(code::Int, to::Tile, from::Tile, rows::Int, columns::Int) =
    $(switch(TRANSFERS, :to, :from, :rows, :columns))
