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

"The memory that every plan runs in, one at a time. It grows to the largest arena asked of it."
@kwdef mutable struct Workspace
    at::Address = C_NULL
    bytes::Int = 0
    const lock::ReentrantLock = ReentrantLock()
end

const WORKSPACE = Workspace()

const HUGE_PAGE = 2 << 20
const MADV_HUGEPAGE = 14

function ensure_size!(workspace::Workspace, bytes::Int)
    aligned() = Address((UInt(workspace.at) + HUGE_PAGE - 1) & ~UInt(HUGE_PAGE - 1))
    if bytes > workspace.bytes
        Libc.free(workspace.at)
        workspace.at, workspace.bytes = Libc.malloc(bytes + HUGE_PAGE), 0
        workspace.at == C_NULL && throw(OutOfMemoryError())
        workspace.bytes = bytes
        # As NumPy does for its large arrays: streaming through small pages costs TLB misses.
        @static Sys.islinux() && ccall(:madvise, Cint, (Address, Csize_t, Cint), aligned(), bytes, MADV_HUGEPAGE)
    end
    return aligned()
end
