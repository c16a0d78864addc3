# Finding the user's line on the stack.

const PACKAGE_FOLDER = dirname(@__DIR__)

"A call on the stack, and whose code it is in: `:user`, `:stdlib` or `:other`."
struct Frame
    owner::Symbol
    call::StackTraces.StackFrame
end

"The frames at each instruction address that has been looked up, innermost first."
const FRAMES = Dict{Ptr{Cvoid},Vector{Frame}}()
const FRAMES_LOCK = ReentrantLock()

function owner_of(call::StackTraces.StackFrame)
    file = String(call.file)
    (call.from_c || call.line < 0 || startswith(file, PACKAGE_FOLDER)) && return :other
    occursin(joinpath("julia", "stdlib", "v1."), file) && return :stdlib
    # Base's files have relative paths, as do the REPL's lines.
    return isabspath(file) || !isfile(joinpath(Sys.BINDIR, Base.DATAROOTDIR, "julia", "base", file)) ? :user : :other
end

look_up(address) = Frame[Frame(owner_of(call), call) for call in StackTraces.lookup(address)]
frames_at(address) = address isa Ptr{Cvoid} ? @lock(FRAMES_LOCK, get!(() -> look_up(address), FRAMES, address)) : look_up(address)

"The innermost call of the user's, or `nothing`. The standard library's calls inside it are added to `passed`."
function user_frame(stack::Vector, passed::Vector{Symbol}=Symbol[])
    for address in stack, (; owner, call) in frames_at(address)
        owner === :user && return call
        owner === :stdlib && push!(passed, call.func)
    end
    return nothing
end

# Source from Python is named like `<julia-1>`, which compiled code takes for a relative path.
source_of(frame::Union{Nothing,StackTraces.StackFrame}) =
    frame === nothing ? NO_SOURCE : Source(replace(String(frame.file), "./<" => "<"), frame.line)

user_source() = source_of(user_frame(backtrace()))
