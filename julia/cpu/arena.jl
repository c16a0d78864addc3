"Offsets for temporary buffers. A buffer takes the place of a dead one of its size, if there is one."
@kwdef mutable struct Arena
    bytes::Int = 0
    const free::Dict{Int,Ints} = Dict{Int,Ints}()
    const live::IdSet{Buffer} = IdSet{Buffer}()
end

padded_size(buffer::Buffer) = (buffer.bytes + 63) & ~63

function reserve!(arena::Arena, buffer::Buffer)
    buffer.base == ARENA && !(buffer in arena.live) || return
    push!(arena.live, buffer)
    free = get!(Ints, arena.free, padded_size(buffer))
    buffer.offset = isempty(free) ? (arena.bytes += padded_size(buffer)) - padded_size(buffer) : pop!(free)
    return
end

function release!(arena::Arena, buffer::Buffer)
    buffer in arena.live || return
    delete!(arena.live, buffer)
    push!(arena.free[padded_size(buffer)], buffer.offset)
    return
end
