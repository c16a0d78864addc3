# Cutting a fused loop into tiles. Arrays that are contiguous or constant along a tile's rows go to the
# kernel as they are; the others are packed into scratch blocks before it, or unpacked from them after
# it. A tile of short rows is taken as one row.

"Shorter rows are quicker to pack than to take one by one."
const FLAT_ROW = 6

"The elements in a tile that needs no scratch blocks."
const DIRECT_TILE = 8 * BLOCK
const TRANSPOSED_ROW = 32

"Where an array is, and how it advances along a tile's rows and columns."
struct Cursor
    base::Int
    offset::Int
    row::Int
    column::Int
end

"A transfer between the memory at `cursor` and the kernel's block at `port`."
struct Move
    code::Int
    cursor::Int
    port::Int
    item_size::Int
end

"A loop as `outer` indices of a `rows` by `columns` plane, which is cut into tiles."
struct Geometry
    outer::Ints
    rows::Int
    columns::Int
    tile_rows::Int
    tile_columns::Int
end

struct TiledLoop
    kernel::Kernel
    geometry::Geometry
    cursors::Vector{Cursor}
    outer_strides::Vector{Ints}
    "`(port, cursor)` for each port that points straight into an array."
    direct::Vector{Tuple{Int,Int}}
    "For each of the kernel's slots, the distance between its rows."
    row_strides::Ints
    packs::Vector{Move}
    unpacks::Vector{Move}
    tiles::Int
    "What a run adds to the work of each of the kernel's operations; 0 if compiling would gain nothing."
    cost::Int
end

"The values that a loop computes, the arrays that it reads, and the stores that it must make."
struct Dataflow
    nodes::Vector{Node}
    loads::Vector{View}
    stores::Vector{Tuple{Int,Assignment}}
end

"Values pass from one assignment to the next in registers, and are stored only if read later."
function dataflow(loop::Loop, position::Int)
    flow = Dataflow(Node[], View[], Tuple{Int,Assignment}[])
    known = Tuple{View,Int}[]
    function value_of(view::View)
        found = findlast(entry -> same_view(entry[1], view), known)
        found === nothing || return known[found][2]
        push!(flow.loads, view)
        id = length(push!(flow.nodes, Node(:load, view.dtype, (0, 0, 0))))
        push!(known, (view, id))
        return id
    end
    for assignment in loop.assignments
        (; op, inputs, output, combine) = assignment
        args = ntuple(i -> i <= length(inputs) ? value_of(inputs[i]) : 0, Val(3))
        dtype = combine === :set ? output.dtype : last(inputs).dtype  # a total may be wider than its terms
        id = op === :copy ? args[1] : length(push!(flow.nodes, Node(op, dtype, args)))
        combine === :set && push!(known, (output, id))
        buffer = output.buffer
        if buffer.base != ARENA || buffer.last_read > position || buffer.accumulated
            push!(flow.stores, (id, assignment))
        end
    end
    return flow
end

"""
Order the axes so that memory is walked most nearly in sequence, and merge those that every array
steps through evenly. Returns the sizes, and for each the axis of `shape` that gives its strides.
"""
function merged_axes(shape::Ints, views::Vector{View})
    sizes, axes = Int[], Int[]
    for axis in axis_order(shape, views)
        if !isempty(axes) && all(v -> v.strides[axes[end]] == v.strides[axis] * shape[axis], views)
            sizes[end] *= shape[axis]
            axes[end] = axis
        else
            push!(sizes, shape[axis])
            push!(axes, axis)
        end
    end
    if length(sizes) > 2 && sizes[end] < FLAT_ROW && sizes[end-1] * sizes[end] < 3 * SHORT_ROW
        # Many small matrices: take the tile's rows from the longest axis.
        swap = [argmax(sizes[1:end-1]), length(sizes) - 1]
        sizes[swap], axes[swap] = sizes[reverse(swap)], axes[reverse(swap)]
    end
    return sizes, axes
end

"An array that runs down the columns is read in tiles of several rows, to use whole cache lines of it."
is_transposed(cursor::Cursor) = 0 < abs(cursor.row) < CACHE_LINE <= abs(cursor.column)

function Geometry(sizes::Ints, cursors::Vector{Cursor})
    rank = length(sizes)
    rows, columns = rank < 2 ? 1 : sizes[end-1], rank < 1 ? 1 : sizes[end]
    is_square = any(is_transposed, cursors)
    tile_columns = min(columns, is_square ? TRANSPOSED_ROW * max(BLOCK ÷ TRANSPOSED_ROW ÷ rows, 1) : even_block(columns, BLOCK, 32))
    tile_rows = is_square || tile_columns == columns ? min(rows, BLOCK ÷ tile_columns) : 1
    return Geometry(sizes[1:end-2], rows, columns, tile_rows, tile_columns)
end

"The same with more rows to a tile, for a loop that has no blocks to keep them in."
function unstaged(geometry::Geometry)
    (; outer, rows, columns, tile_columns) = geometry
    is_flat(geometry) || tile_columns < columns ? geometry : Geometry(outer, rows, columns, even_block(rows, DIRECT_TILE ÷ columns), columns)
end

is_flat(geometry::Geometry) = geometry.columns < FLAT_ROW

function Cursor(view::View, axes::Ints)
    row = length(axes) < 2 ? 0 : view.strides[axes[end-1]]
    column = isempty(axes) ? item_size(view.dtype) : view.strides[axes[end]]
    return Cursor(view.buffer.base, view.buffer.offset + view.offset, row, column)
end

"Whether the elements are `spacing` bytes apart along each row that the kernel gets."
is_spaced(cursor::Cursor, geometry::Geometry, spacing::Int) =
    cursor.column == spacing && (!is_flat(geometry) || geometry.tile_rows == 1 || cursor.row == spacing * geometry.columns)

"What the kernel does to make a store by itself, or `nothing` if the store has to be unpacked."
function direct_result((; nodes, stores)::Dataflow, index::Int, cursor::Cursor, geometry::Geometry)
    id, (; output, combine) = stores[index]
    # Stores that overlap go one after another, each over the whole tile.
    any(earlier -> may_overlap(stores[earlier][2].output, output), 1:index-1) && return nothing
    is_spaced(cursor, geometry, item_size(output.dtype)) && return Result(id, combine, output.dtype, false)
    folds = combine === :add && nodes[id].dtype <: Union{Float,Int64} && is_spaced(cursor, geometry, 0)
    return folds ? Result(id, combine, output.dtype, true) : nothing
end

function TiledLoop(shape::Ints, flow::Dataflow)
    (; nodes, loads, stores) = flow
    views = append!(copy(loads), (assignment.output for (_, assignment) in stores))
    sizes, axes = merged_axes(shape, views)
    cursors = Cursor[Cursor(view, axes) for view in views]
    geometry = Geometry(sizes, cursors)
    direct, row_strides, packs, unpacks = Tuple{Int,Int}[], Int[], Move[], Move[]
    move(combine::Symbol, to::DataType, from::DataType, cursor::Int, port::Int) =
        Move(transfer_code(combine, to, from), cursor, port, item_size(from))
    direct_port(cursor::Int) = first(last(push!(direct, (length(push!(row_strides, cursors[cursor].row)), cursor))))
    staged_port(dtype::DataType) = length(push!(row_strides, geometry.tile_columns * item_size(dtype)))

    port_of = zeros(Int, length(nodes))  # where a value's whole tile can be read
    for (cursor, id) in enumerate(findall(is_load, nodes))
        dtype = nodes[id].dtype
        if is_spaced(cursors[cursor], geometry, 0)
            nodes[id] = Node(:uniform, dtype, nodes[id].args)
            direct_port(cursor)
        elseif is_spaced(cursors[cursor], geometry, item_size(dtype))
            port_of[id] = direct_port(cursor)
        else
            port_of[id] = staged_port(dtype)
            push!(packs, move(:set, dtype, dtype, cursor, port_of[id]))
        end
    end

    results = Result[]
    for (index, (id, (; output, combine))) in enumerate(stores)
        cursor, dtype = length(loads) + index, nodes[id].dtype
        result = direct_result(flow, index, cursors[cursor], geometry)
        if result !== nothing
            push!(results, result)
            port = direct_port(cursor)
            # An array that is added into would no longer hold this value for later stores.
            is_added_to = any(((_, other),) -> other.combine !== :set && other.output.buffer === output.buffer, stores)
            is_added_to || port_of[id] != 0 || (port_of[id] = port)
            continue
        end
        if port_of[id] == 0
            push!(results, Result(id, :set, dtype, false))
            port_of[id] = staged_port(dtype)
        end
        push!(unpacks, move(combine, output.dtype, dtype, cursor, port_of[id]))
    end

    kernel = kernel_for(KernelBody(nodes, results))
    append!(row_strides, zeros(Int, kernel.slots - length(row_strides)))
    tiling = isempty(packs) && isempty(unpacks) ? unstaged(geometry) : geometry
    (; outer, rows, columns, tile_rows, tile_columns) = tiling
    outer_strides = isempty(outer) ? Ints[] : Ints[v.strides[axes[1:end-2]] for v in views]
    tiles = prod(outer) * cld(rows, tile_rows) * cld(columns, tile_columns)
    calls = is_flat(tiling) ? tiles : prod(shape) ÷ tile_columns
    is_worth_compiling = length(kernel.instructions) > 1 || (!isempty(kernel.instructions) && calls > 4 * tiles)
    cost = is_worth_compiling ? prod(shape) + CALL_COST * calls : 0
    return TiledLoop(kernel, tiling, cursors, outer_strides, direct, row_strides, packs, unpacks, tiles, cost)
end
