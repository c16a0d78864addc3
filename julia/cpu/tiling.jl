# Cutting a fused loop into tiles. Arrays that are contiguous across a tile go to the kernel as
# they are; the others are packed into scratch blocks before it, or unpacked from them after it.

"Rows at least this long make a tile by themselves, so that slices of them need no packing."
const LONG_ROW = 48
const TRANSPOSED_ROW = 32
const CACHE_LINE = 64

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
    packs::Vector{Move}
    unpacks::Vector{Move}
    tiles::Int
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
        id = op === :copy ? args[1] : length(push!(flow.nodes, Node(op, output.dtype, args)))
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
    # Broadcast arrays and totals are the smaller ones, which stay in the cache in any order.
    voters = all(repeats_elements, views) ? views : filter(!repeats_elements, views)
    # The geometric mean of the strides, so that one array in another order is outvoted.
    function span(axis::Int)
        moving = count(view -> view.strides[axis] != 0, voters)
        return -sum(view -> log2(max(1, abs(view.strides[axis]))), voters; init=0.0) / max(moving, 1)
    end
    for axis in sort!(collect(eachindex(shape)); by=span, alg=InsertionSort)
        if !isempty(axes) && all(v -> v.strides[axes[end]] == v.strides[axis] * shape[axis], views)
            sizes[end] *= shape[axis]
            axes[end] = axis
        else
            push!(sizes, shape[axis])
            push!(axes, axis)
        end
    end
    if length(sizes) > 2 && sizes[end-1] * sizes[end] < LONG_ROW
        # Many small matrices: take the tile's rows from the longest axis.
        swap = [argmax(sizes[1:end-1]), length(sizes) - 1]
        sizes[swap], axes[swap] = sizes[reverse(swap)], axes[reverse(swap)]
    end
    return sizes, axes
end

"An array that runs down the columns is read in square tiles, to use whole cache lines of it."
is_transposed(cursor::Cursor) = 0 < abs(cursor.row) < CACHE_LINE <= abs(cursor.column)

function Geometry(sizes::Ints, cursors::Vector{Cursor})
    rank = length(sizes)
    rows, columns = rank < 2 ? 1 : sizes[end-1], rank < 1 ? 1 : sizes[end]
    tile_columns = min(columns, any(is_transposed, cursors) ? TRANSPOSED_ROW : BLOCK)
    tile_rows = tile_columns >= LONG_ROW ? 1 : min(rows, BLOCK ÷ tile_columns)
    return Geometry(sizes[1:end-2], rows, columns, tile_rows, tile_columns)
end

function Cursor(view::View, axes::Ints)
    row = length(axes) < 2 ? 0 : view.strides[axes[end-1]]
    column = isempty(axes) ? item_size(view.dtype) : view.strides[axes[end]]
    return Cursor(view.buffer.base, view.buffer.offset + view.offset, row, column)
end

"Whether the elements of a tile are `spacing` bytes apart throughout."
function is_spaced(cursor::Cursor, (; columns, tile_rows, tile_columns)::Geometry, spacing::Int)
    whole_rows = spacing == 0 || tile_columns == columns
    return cursor.column == spacing && (tile_rows == 1 || (whole_rows && cursor.row == spacing * columns))
end

function TiledLoop(shape::Ints, flow::Dataflow)
    (; nodes, loads, stores) = flow
    views = append!(copy(loads), (assignment.output for (_, assignment) in stores))
    sizes, axes = merged_axes(shape, views)
    cursors = Cursor[Cursor(view, axes) for view in views]
    geometry = Geometry(sizes, cursors)
    direct, packs, unpacks = Tuple{Int,Int}[], Move[], Move[]
    move(combine::Symbol, to::DataType, from::DataType, cursor::Int, port::Int) =
        Move(transfer_code(combine, to, from), cursor, port, item_size(from))

    port_of = zeros(Int, length(nodes))  # where a value's whole block can be read
    for (port, id) in enumerate(findall(is_load, nodes))
        dtype = nodes[id].dtype
        if is_spaced(cursors[port], geometry, 0)
            nodes[id] = Node(:uniform, dtype, nodes[id].args)
            push!(direct, (port, port))
            continue
        end
        port_of[id] = port
        is_spaced(cursors[port], geometry, item_size(dtype)) ? push!(direct, (port, port)) :
        push!(packs, move(:set, dtype, dtype, port, port))
    end

    results = Int[]
    for (index, (id, (; output, combine))) in enumerate(stores)
        cursor, dtype = length(loads) + index, nodes[id].dtype
        if port_of[id] == 0
            port_of[id] = length(loads) + length(push!(results, id))
            # An array that is added into would no longer hold this value for later stores.
            if !any(((_, other),) -> other.combine !== :set && other.output.buffer === output.buffer, stores) &&
               is_spaced(cursors[cursor], geometry, item_size(dtype))
                push!(direct, (port_of[id], cursor))
                continue
            end
        end
        push!(unpacks, move(combine, output.dtype, dtype, cursor, port_of[id]))
    end

    outer_strides = isempty(geometry.outer) ? Ints[] : Ints[v.strides[axes[1:end-2]] for v in views]
    tiles = prod(geometry.outer) * cld(geometry.rows, geometry.tile_rows) * cld(geometry.columns, geometry.tile_columns)
    kernel, cost = kernel_for(KernelBody(nodes, results)), prod(shape) + CALL_COST * tiles
    return TiledLoop(kernel, geometry, cursors, outer_strides, direct, packs, unpacks, tiles, cost)
end
