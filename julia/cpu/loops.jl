# Running a `TiledLoop`.

# Each assignment has up to three operands and a result, and may need a temporary for each.
const MAX_CURSORS = 4 * MAX_ASSIGNMENTS
const MAX_SLOTS = 2 * MAX_CURSORS

"The memory that `run_tiles` works in: a table of origins, a table of slots, and the blocks."
const SCRATCH_BYTES = 8 * (MAX_CURSORS + MAX_SLOTS) + MAX_SLOTS * BLOCK_BYTES

"In place of a base: the memory that follows a worker's scratch."
const PRIVATE = 0

"The outer index, the row and the column at which a tile starts. Tiles are numbered from 0."
function tile_position((; rows, columns, tile_rows, tile_columns)::Geometry, tile::Int)
    tile == 0 && return (0, 0, 0)
    rest, column = divrem(tile, cld(columns, tile_columns))
    outer, row = divrem(rest, cld(rows, tile_rows))
    return (outer, row * tile_rows, column * tile_columns)
end

@inline tile_size((; rows, columns, tile_rows, tile_columns)::Geometry, row::Int, column::Int) =
    (min(tile_rows, rows - row), min(tile_columns, columns - column))

@inline outer_shift(loop::TiledLoop, cursor::Int, outer::Int) =
    outer == 0 ? 0 : offset_of(outer, loop.geometry.outer, loop.outer_strides[cursor])

warm!(loop::TiledLoop, runs::Int) = warm!(loop.kernel, runs * loop.cost)

function run_loop(loop::TiledLoop, bases::Vector{Address}, scratch::Address)
    IN_PARALLEL[] || warm!(loop, 1)  # nothing is compiled while the workers are busy
    run_tiles(loop, loop.cursors, 0:loop.tiles-1, bases, scratch)
end

function run_tiles(
    loop::TiledLoop, cursors::Vector{Cursor}, tiles::UnitRange{Int}, bases::Vector{Address}, scratch::Address,
)
    (; kernel, geometry) = loop
    origins = Ptr{Address}(scratch)
    slots = origins + 8 * MAX_CURSORS
    blocks = Address(slots + 8 * MAX_SLOTS)
    for slot in 1:kernel.slots
        unsafe_store!(slots, blocks + (slot - 1) * BLOCK_BYTES, slot)
    end
    outer, row, column = tile_position(geometry, first(tiles))
    for tile in tiles
        if tile == first(tiles) || row == column == 0
            for (k, cursor) in enumerate(cursors)
                base = cursor.base == PRIVATE ? scratch + SCRATCH_BYTES : bases[cursor.base]
                unsafe_store!(origins, base + cursor.offset + outer_shift(loop, k, outer), k)
            end
        end
        tile & 63 == 63 && check_interrupt()
        run_tile(loop, origins, slots, row, column)
        (column += geometry.tile_columns) < geometry.columns && continue
        column = 0
        (row += geometry.tile_rows) < geometry.rows && continue
        row, outer = 0, outer + 1
    end
end

@inline function run_tile(loop::TiledLoop, origins::Ptr{Address}, slots::Ptr{Address}, row::Int, column::Int)
    (; geometry, cursors, row_strides) = loop
    rows, columns = tile_size(geometry, row, column)
    @inline function in_memory(k::Int)
        cursor = @inbounds cursors[k]
        at = unsafe_load(origins, k) + row * cursor.row + column * cursor.column
        return Tile(at, cursor.row, cursor.column)
    end
    @inline in_block(move::Move) = Tile(unsafe_load(slots, move.port), @inbounds(row_strides[move.port]), move.item_size)
    for (port, cursor) in loop.direct
        unsafe_store!(slots, in_memory(cursor).at, port)
    end
    for move in loop.packs
        call_transfer(move.code, in_block(move), in_memory(move.cursor), rows, columns)
    end
    kernel_rows, count = is_flat(geometry) ? (1, rows * columns) : (rows, columns)
    GC.@preserve row_strides run_kernel(loop.kernel, kernel_rows, count, slots, pointer(row_strides))
    for move in loop.unpacks
        call_transfer(move.code, in_memory(move.cursor), in_block(move), rows, columns)
    end
end
