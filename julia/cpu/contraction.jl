# Matrix products whose rows, columns and depth are each several axes of strided views. The windows
# of an image are such a view, so a convolution needs no unfolded copy of its input.
#
# The left factor is read where it lies, through tables of offsets. A block of the right factor is
# packed into panels a few vectors wide, and a block of the result is summed in panels too.

const STRIP_ROWS = 6
const PANEL_VECTORS = VECTOR_REGISTERS ÷ 8
const PANEL_BYTES = PANEL_VECTORS * VECTOR_BYTES

# The limits of a block. Its packed factor should stay in the L2 cache.
const SLICE_DEPTH = 384
const BLOCK_PANELS = 512 ÷ PANEL_BYTES
const BLOCK_ROWS = 192 * STRIP_ROWS

"How far ahead of a copy its memory is asked for."
const LINES_AHEAD = 9

"Axes that count as one, and their strides in one array."
struct AxisGroup
    shape::Ints
    strides::Ints
end

"A stack of matrices in a view."
struct GroupedView
    view::View
    batch::AxisGroup
    rows::AxisGroup
    columns::AxisGroup
end

function GroupedView(view::View, batch::Ints, rows::Ints, columns::Ints)
    group(axes::Ints) = (kept = filter(i -> view.shape[i] != 1, axes); AxisGroup(view.shape[kept], view.strides[kept]))
    return GroupedView(view, group(batch), group(rows), group(columns))
end

size_of(group::AxisGroup) = prod(group.shape)
offset_of(index::Int, group::AxisGroup) = offset_of(index, group.shape, group.strides)

"The byte offsets of `count` consecutive indices of a group of axes."
struct Offsets
    table::Ptr{Int}
    count::Int
end

@inline Base.getindex(offsets::Offsets, i::Int) = unsafe_load(offsets.table, i)

"Fill `table` for the `indices` (from 0). The position along each axis is kept after their offsets."
function tabulate!(table::Ptr{Int}, (; shape, strides)::AxisGroup, indices::UnitRange{Int})
    count, rank, rest = length(indices), length(shape), first(indices)
    offset = offset_of(rest, shape, strides)
    for axis in rank:-1:1
        rest, position = divrem(rest, shape[axis])
        unsafe_store!(table, position, count + axis)
    end
    @inbounds for i in 1:count
        unsafe_store!(table, offset, i)
        for axis in rank:-1:1
            position = unsafe_load(table, count + axis) + 1
            wraps = position == shape[axis]
            unsafe_store!(table, wraps ? 0 : position, count + axis)
            offset += strides[axis]
            wraps || break
            offset -= position * strides[axis]
        end
    end
    return Offsets(table, count)
end

"`lines` rows of a block, cut into panels. One spare line keeps panels out of each other's cache sets."
struct Panels
    at::Address
    lines::Int
end

panel_at(panels::Panels, panel::Int) = panels.at + panel * (panels.lines + 1) * PANEL_BYTES

@inline function column_at(panels::Panels, ::Type{T}, column::Int) where {T}
    panel, byte = divrem((column - 1) * sizeof(T), PANEL_BYTES)
    return panel_at(panels, panel) + byte
end

"""
Call `move(type, in_panels, in_matrix)` to cover a block of the matrix at `origin`, with a `type`
that is a vector of `T` wherever that many columns are adjacent.
"""
@inline function each_piece(move, ::Type{T}, panels::Panels, origin::Address, lines::Offsets, columns::Offsets) where {T}
    lanes, adjacent = VECTOR_BYTES ÷ sizeof(T), UInt64(0)
    for start in 1:lanes:columns.count
        stop = min(start + lanes - 1, columns.count)
        if stop - start + 1 == lanes && all(j -> columns[j+1] - columns[j] == sizeof(T), start:stop-1)
            adjacent |= UInt64(1) << (start ÷ lanes)
            continue
        end
        for j in start:stop
            packed, column = column_at(panels, T, j), origin + columns[j]
            for i in 1:lines.count
                move(T, packed + (i - 1) * PANEL_BYTES, column + lines[i])
                @never_vectorise
            end
        end
    end
    adjacent == 0 && return
    for i in 1:lines.count
        packed, line, ahead = panels.at + (i - 1) * PANEL_BYTES, origin + lines[i], origin + lines[min(i + LINES_AHEAD, lines.count)]
        left, j = adjacent, 1
        while left != 0
            prefetch(ahead + columns[j])
            for v in 0:PANEL_VECTORS-1
                isodd(left >> v) && move(lanes_of(T), packed + v * VECTOR_BYTES, line + columns[j+v*lanes])
            end
            packed += panel_at(panels, 1) - panels.at
            left, j = left >> PANEL_VECTORS, j + PANEL_VECTORS * lanes
        end
    end
end

function pack!(panels::Panels, ::Type{T}, origin::Address, lines::Offsets, columns::Offsets) where {T}
    full, spare = divrem(columns.count * sizeof(T), PANEL_BYTES)
    # What was left in the spare columns could be subnormal, which is slow.
    spare == 0 || Libc.memset(panel_at(panels, full), 0, lines.count * PANEL_BYTES)
    each_piece((V, to, from) -> store!(to, load(V, from)), T, panels, origin, lines, columns)
end

unpack!(panels::Panels, ::Type{T}, origin::Address, lines::Offsets, columns::Offsets) where {T} =
    each_piece((V, from, to) -> store!(to, load(V, from)), T, panels, origin, lines, columns)

"Set or add to one tile at `sums`: the product of the `rows` that start at these addresses, and a panel."
@generated function contract_tile!(
    sums::Address, ::Type{T}, rows::NTuple{STRIP_ROWS,Address}, depth::Offsets, panel::Address, is_first::Bool,
) where {T}
    V, vectors = lanes_of(T), 1:PANEL_VECTORS
    total(i, j) = Symbol(:total, i, j)
    each(f) = Expr(:block, (f(i, j) for i in 1:STRIP_ROWS for j in vectors)...)
    place(i, j) = (i - 1) * PANEL_VECTORS + j
    return quote
        $(each((i, j) -> :($(total(i, j)) = splat(zero(T)))))
        for k in 1:depth.count
            offset = depth[k]
            right = ($((:(load($V, panel, $j)) for j in vectors)...),)
            $(each((i, j) -> :($(total(i, j)) = muladd(splat(load(T, rows[$i] + offset)), right[$j], $(total(i, j))))))
            panel += PANEL_BYTES
            $(Expr(:loopinfo, (Symbol("llvm.loop.unroll.count"), 4)))
        end
        if !is_first
            $(each((i, j) -> :($(total(i, j)) = load($V, sums, $(place(i, j))) + $(total(i, j)))))
        end
        $(each((i, j) -> :(store!(sums, $(total(i, j)), $(place(i, j))))))
        return nothing
    end
end

"`result = left * right`, in blocks that threads take as they come free. With `chain`, zero times anything is zero."
struct Contraction{T} <: Function
    left::GroupedView
    right::GroupedView
    result::GroupedView
    chain::Bool
    block_rows::Int
    block_columns::Int
    threads::Int
end

"The length of the parts, a multiple of `unit`, when `size` is cut into at most `parts`."
part_length(size::Int, parts::Int, unit::Int) = cld(size, parts * unit) * unit

function Contraction{T}(left::GroupedView, right::GroupedView, result::GroupedView, chain::Bool) where {T}
    batch, rows, columns = size_of(result.batch), size_of(result.rows), size_of(result.columns)
    work = batch * rows * columns * size_of(left.columns)
    threads = threads_for_products(work)
    width = PANEL_BYTES ÷ sizeof(T)
    down, across = cld(rows, BLOCK_ROWS), cld(columns, BLOCK_PANELS * width)
    # Give the threads equal shares. Cutting across costs less, since no panel is packed twice.
    while (blocks = batch * down * across) < 4 * threads && blocks % threads != 0
        columns >= 2 * width * (across + 1) ? (across += 1) : (down += 1)
    end
    return Contraction{T}(left, right, result, chain, part_length(rows, down, STRIP_ROWS), part_length(columns, across, width), threads)
end

block_counts((; result, block_rows, block_columns)::Contraction) =
    (size_of(result.batch), cld(size_of(result.rows), block_rows), cld(size_of(result.columns), block_columns))

part_at(index::Int, length::Int, group::AxisGroup) = index*length:min((index + 1) * length, size_of(group))-1

function contract_block!(c::Contraction{T}, block::Int, bases::Vector{Address}, scratch::Address) where {T}
    (; left, right, result) = c
    _, down, across = block_counts(c)
    member, place = divrem(block, down * across)
    rows, columns = part_at(place ÷ across, c.block_rows, result.rows), part_at(place % across, c.block_columns, result.columns)
    origin(x::GroupedView) = address(bases, x.view) + offset_of(member, x.batch)
    table(slot::Int) = Ptr{Int}(scratch) + slot * 16 * BLOCK_ROWS
    packed = Panels(Address(table(4)), SLICE_DEPTH)
    sums = Panels(panel_at(packed, BLOCK_PANELS), c.block_rows)
    left_rows, right_columns = tabulate!(table(0), left.rows, rows), tabulate!(table(1), right.columns, columns)
    left_origin, right_origin, depth = origin(left), origin(right), size_of(left.columns)
    slices, panels = cld(depth, SLICE_DEPTH), cld(length(columns) * sizeof(T), PANEL_BYTES)
    # Where each strip is a little of many distant rows, the processor does not see the next one coming.
    is_scattered = minimum(abs, left.rows.strides; init=typemax(Int)) < maximum(abs, left.columns.strides; init=0)
    for slice in 0:slices-1
        indices = depth*slice÷slices:depth*(slice+1)÷slices-1
        pack!(packed, T, right_origin, tabulate!(table(2), right.rows, indices), right_columns)
        left_columns = tabulate!(table(3), left.columns, indices)
        for above in 0:STRIP_ROWS:length(rows)-1
            # The last tile repeats its last row.
            starts = ntuple(i -> left_origin + left_rows[min(above + i, left_rows.count)], Val(STRIP_ROWS))
            next = left_origin + left_rows[min(above + 2 * STRIP_ROWS, left_rows.count)]
            for panel in 0:panels-1
                is_scattered && foreach(k -> prefetch(next + left_columns[k]), 2*panel+1:2*panels:left_columns.count)
                tile = panel_at(sums, panel) + above * PANEL_BYTES
                contract_tile!(tile, T, starts, left_columns, panel_at(packed, panel), slice == 0)
            end
        end
    end
    c.chain && redo_nans!(sums, c, left_origin, right_origin, left_rows, right_columns)
    unpack!(sums, T, origin(result), tabulate!(table(0), result.rows, rows), tabulate!(table(1), result.columns, columns))
    return nothing
end

"Work out each NaN among `sums` again, in case it was zero times something."
function redo_nans!(sums::Panels, c::Contraction{T}, left::Address, right::Address, rows::Offsets, columns::Offsets) where {T}
    width = PANEL_BYTES ÷ sizeof(T)
    for before in 0:width:columns.count-1
        panel = panel_at(sums, before ÷ width)
        holds_nan(T, panel, rows.count * width) || continue
        for i in 1:rows.count, j in 1:min(width, columns.count - before)
            isnan(load(T, panel, (i - 1) * width + j)) || continue
            total = 0.0
            for k in 0:size_of(c.left.columns)-1
                a = load(T, left + rows[i] + offset_of(k, c.left.columns))
                total += chain_multiply(a, load(T, right + columns[before+j] + offset_of(k, c.right.rows)))
                isnan(total) && break
            end
            store!(panel, T(total), (i - 1) * width + j)
        end
    end
end

"What each thread does. A block's value does not depend on who takes it."
struct TakeBlocks{T} <: Function
    contraction::Contraction{T}
    taken::Threads.Atomic{Int}
    bases::Vector{Address}
end

function ((; contraction, taken, bases)::TakeBlocks)(scratch::Address)
    while (block = Threads.atomic_add!(taken, 1)) < prod(block_counts(contraction))
        check_interrupt()
        contract_block!(contraction, block, bases, scratch)
    end
end

function (c::Contraction)(bases::Vector{Address}, scratch::Address)
    job = TakeBlocks(c, Threads.Atomic{Int}(0), bases)
    c.threads == 1 || IN_PARALLEL[] ? job(scratch) : in_parallel(() -> job(scratch), fill(job, c.threads - 1))
    return nothing
end

"Add the step `result = left * right`. None of them may be empty."
function contract!(lowering::Lowering, result::GroupedView, left::GroupedView, right::GroupedView, chain::Bool)
    run = Contraction{result.view.dtype}(left, right, result, chain)
    push!(lowering.steps, Control(run, [left.view, right.view], [result.view]))
    return nothing
end
