# The shadows of the elements in a `Memory`. Arrays that share memory share these, as they do their values.

mutable struct Storage
    "All the elements, if they are numbers, in the shape of the array that last wrote them all."
    node::Union{Nothing,Node}
    "By position, the elements that have been written one at a time since."
    const cells::Dict{Int,Any}
    "Memories that get each write too. They stand for this one with other gradients, as the result of a function with a rule may."
    const twins::Vector{Any}
    writes::Int
end
Storage(node::Union{Nothing,Node}=nothing) = Storage(node, Dict{Int,Any}(), Any[], 0)

function storage_of(session::Session, memory::Memory)::Union{Nothing,Storage}
    isempty(session.wrapped) || check_overlaps(session, memory)
    return get(session.memories, memory, nothing)
end

function storage_for!(tape::Tape, memory::Memory)::Storage
    storage = element_storage(tape, memory)
    return storage === nothing ? (tape.session.memories[memory] = Storage()) : storage
end

"The storage of `memory`, whose elements are about to be used as they lie. The packed booleans of a `BitArray` are fixed first."
function element_storage(tape::MaybeTape, memory::Memory)::Union{Nothing,Storage}
    storage = tape === nothing ? nothing : storage_of(tape.session, memory)
    node = storage === nothing ? nothing : storage.node
    node !== nothing && node.type.dtype !== element_type(memory) || return storage
    guard!(tape, node)
    delete!(tape.session.memories, memory)
    return nothing
end

function stored_node(tape::Tape, memory::Memory, node::Node)
    node.value === nothing && !is_on(tape, node) && (node.value = copied(memory))
    return operand_on(tape, node)
end

"The element at a `position` of `memory`, or `UNSET`."
function element(tape::MaybeTape, memory::Memory, position::Int)
    value, storage = element_at(memory, position), element_storage(tape, memory)
    storage === nothing && return value
    cell, node = get(storage.cells, position, nothing), storage.node
    (cell !== nothing || node === nothing || !is_live(node)) && return beside(cell, value)
    shape = node.type.shape
    start = Int[(position - 1) ÷ prod(view(shape, 1:axis-1)) % shape[axis] for axis in eachindex(shape)]
    return tracked(tape, value, Primitives.slice(stored_node(tape, memory, node), start, zero(start), Int[]))
end

function set_element!(tape::MaybeTape, memory::Memory, position::Int, value, is_echo::Bool=false)
    storage = value isa Shadow ? storage_for!(tape::Tape, memory) : element_storage(tape, memory)
    set_element_at!(memory, position, plain(value))
    storage === nothing && return
    value isa Shadow || storage.node !== nothing ? (storage.cells[position] = value) : delete!(storage.cells, position)
    for twin in (is_echo ? Any[] : storage.twins)
        set_element!(tape, twin, position, value, true)
    end
    after_write!(tape, memory, storage)
end

function after_write!(tape::Tape, memory::Memory, storage::Storage)
    storage.writes += 1
    storage.node === nothing && isempty(storage.cells) && isempty(storage.twins) && delete!(tape.session.memories, memory)
    return nothing
end

"The numbers in `cells`, as a vector."
function stacked(tape::Tape, cells::Vector{Any}, dtype::DataType)
    return joined(Traced[Primitives.reshape(Primitives.cast(traced(tape, cells[i]), dtype), [1]) for i in eachindex(cells)], 0)
end

"All of `memory` as one statement."
function whole_memory(tape::Tape, memory::Memory, storage::Storage)::Traced
    node, count = storage.node, stored_count(memory)
    isempty(storage.cells) && return node === nothing ? constant_operand(tape, memory, [count]) : stored_node(tape, memory, node)
    positions = sort!(collect(keys(storage.cells)))
    news = stacked(tape, Any[storage.cells[position] for position in positions], element_type(memory))
    if length(positions) < count
        old = node === nothing ? constant_operand(tape, memory, [count]) : flat(stored_node(tape, memory, node))
        news = positions[end] - positions[1] + 1 == length(positions) ? Primitives.set_slice(old, news, [positions[1] - 1], [1]) :
               Primitives.scatter(old, IR.make_tuple(tape.builder, [constant_operand(tape, positions .- 1, [length(positions)])]), news)
    end
    # A tape that adds nothing to its parent must leave that one's arrays as they were.
    tape.isolated && tape.parent !== nothing && return news
    storage.node = node_on(tape, news)
    empty!(storage.cells)
    return news
end

"The array of this `shape` that starts at `place`."
function window(tape::Tape, place, shape::Ints)::Traced
    memory, start, count = getfield(place, :mem)::Memory, position_of(place), prod(shape)
    storage = element_storage(tape, memory)
    (storage === nothing || count == 0) && return constant_operand(tape, array_at(place, [count]), shape, memory)
    if count < stored_count(memory) && count <= length(storage.cells) && all(in(keys(storage.cells)), start:start+count-1)
        return reshaped(stacked(tape, Any[storage.cells[position] for position in start:start+count-1], element_type(memory)), shape)
    end
    x = whole_memory(tape, memory, storage)
    return reshaped(count == stored_count(memory) ? x : Primitives.slice(flat(x), [start - 1], [1], [count]), shape)
end

"Note that the elements from `place` on, which Julia has written, are those of `x`; or are `count` plain ones."
function shade_window!(tape::Tape, place, x::Union{Nothing,Traced}, count::Int, is_echo::Bool=false)
    memory, start = getfield(place, :mem)::Memory, position_of(place)
    count == 0 && return
    storage = x === nothing ? element_storage(tape, memory) : storage_for!(tape, memory)
    storage === nothing && return
    for twin in (is_echo ? Any[] : storage.twins)
        echo = Core.memoryrefnew(first_place(twin), start, true)
        copy_numbers!(echo, place, count)
        shade_window!(tape, echo, x, count, true)
    end
    filter!(cell -> !(start <= cell.first < start + count), storage.cells)
    if count == stored_count(memory)
        storage.node = x === nothing ? nothing : node_on(tape, x)
    elseif x !== nothing || storage.node !== nothing
        news = x === nothing ? constant_operand(tape, array_at(place, [count]), [count]) : flat(x)
        storage.node = node_on(tape, Primitives.set_slice(flat(whole_memory(tape, memory, storage)), news, [start - 1], [1]))
    end
    after_write!(tape, memory, storage)
end

"As `unsafe_copyto!` on two places in memory."
function copy_elements!(tape::Tape, to, from, count::Int)
    source, target = getfield(from, :mem)::Memory, getfield(to, :mem)::Memory
    count > 0 || return
    Core.memoryrefnew(to, count, true), Core.memoryrefnew(from, count, true)
    given, held = element_storage(tape, source), element_storage(tape, target)
    has_node(storage::Union{Nothing,Storage}) = storage !== nothing && (storage.node !== nothing || !isempty(storage.twins))
    start, offset = position_of(from), position_of(to) - position_of(from)
    if has_node(given) || has_node(held)
        x = given === nothing ? nothing : count == stored_count(source) ? whole_memory(tape, source, given) : window(tape, from, [count])
        copy_numbers!(to, from, count)
        return shade_window!(tape, to, x, count)
    end
    moved = given === nothing ? Dict{Int,Any}() : filter(cell -> start <= cell.first < start + count, given.cells)
    unsafe_copyto!(to, from, count)
    held === nothing && isempty(moved) && return
    held = storage_for!(tape, target)
    filter!(cell -> !(start <= cell.first - offset < start + count), held.cells)
    for (position, cell) in moved
        held.cells[position+offset] = cell
    end
    after_write!(tape, target, held)
end

"The addresses that `memory` takes up."
function extent(memory::Memory)
    start = UInt(getfield(memory, :ptr)::Ptr{Cvoid})
    return start:start+Core.sizeof(memory)::Int-1
end

function check_overlaps(session::Session, memory::Memory)
    is_wrapped = any(i -> session.wrapped[i] === memory, eachindex(session.wrapped))
    for other in (is_wrapped ? collect(keys(session.memories)) : session.wrapped)
        other !== memory && haskey(session.memories, other) && !isempty(intersect(extent(other), extent(memory))) && refuse(
            "An array from `unsafe_wrap` shares its memory with one that holds traced values. Use `view` or `reshape`.")
    end
end
