"The memory that every plan runs in, one at a time. It grows to the largest arena asked of it."
@kwdef mutable struct Workspace
    at::Address = C_NULL
    bytes::Int = 0
    const lock::ReentrantLock = ReentrantLock()
    "The addresses that the running plan was given."
    bases::Vector{Address} = Address[]
    "How far compiling kernels has advanced the world age."
    kernel_worlds::UInt = 0
    "How many runs in a row have needed only a small part of it."
    idle_runs::Int = 0
end

const WORKSPACE = Workspace()

const HUGE_PAGE = 2 << 20
const MADV_HUGEPAGE = 14

"A program's first run may be its only one, as while tracing, so it keeps no more memory than this."
const KEPT_AFTER_FIRST_RUN = 16 << 20

function shrink!(workspace::Workspace)
    @lock workspace.lock begin
        Libc.free(workspace.at)
        workspace.at, workspace.bytes = C_NULL, 0
    end
end

const MAX_IDLE_RUNS = 256

"After a run that needed `bytes`: give back a large workspace that the latest runs have had no use for."
@inline function shrink_if_idle!(workspace::Workspace, bytes::Int)
    is_idle = workspace.bytes > max(4 * bytes, KEPT_AFTER_FIRST_RUN)
    workspace.idle_runs = is_idle ? workspace.idle_runs + 1 : 0
    workspace.idle_runs < MAX_IDLE_RUNS || shrink!(workspace)
    return nothing
end

"As NumPy does for its large arrays: streaming through small pages costs TLB misses."
function prefer_huge_pages(at::Address, bytes::Int)
    skipped = UInt(at) % 4096
    @static Sys.islinux() && ccall(:madvise, Cint, (Address, Csize_t, Cint), at - skipped, bytes + skipped, MADV_HUGEPAGE)
    return nothing
end

function ensure_size!(workspace::Workspace, bytes::Int)
    aligned() = Address((UInt(workspace.at) + HUGE_PAGE - 1) & ~UInt(HUGE_PAGE - 1))
    if bytes > workspace.bytes
        Libc.free(workspace.at)
        workspace.at, workspace.bytes = Libc.malloc(bytes + HUGE_PAGE), 0
        workspace.at == C_NULL && throw(OutOfMemoryError())
        workspace.bytes = bytes
        prefer_huge_pages(aligned(), bytes)
    end
    return aligned()
end

"""
    generation() -> UInt

A number that changes whenever a rule or any other method may have been defined or deleted. A program
that was traced or differentiated in another generation may be out of date.
"""
generation() = Base.get_world_counter() - WORKSPACE.kernel_worlds

"Call `f()` in the middle of a plan. Other plans may run meanwhile, in any task, in memory of their own."
function outside_workspace(@nospecialize(f))
    workspace = WORKSPACE
    (; at, bytes, bases) = workspace
    addresses = copy(bases)
    workspace.at, workspace.bytes = C_NULL, 0
    unlock(workspace.lock)
    try
        return f()
    finally
        lock(workspace.lock)
        Libc.free(workspace.at)
        workspace.at, workspace.bytes, workspace.bases = at, bytes, copyto!(bases, addresses)
    end
end
