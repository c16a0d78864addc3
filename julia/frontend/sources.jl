# Finding the user's line on the stack.

const PACKAGE_FOLDER = dirname(@__DIR__)

"The innermost frame of the user's at each instruction address that has been looked up, or `nothing`."
const USER_FRAMES = Dict{Ptr{Cvoid},Union{Nothing,StackTraces.StackFrame}}()
const USER_FRAMES_LOCK = ReentrantLock()

function is_users(frame::StackTraces.StackFrame)
    file = String(frame.file)
    (frame.from_c || frame.line < 0 || startswith(file, PACKAGE_FOLDER)) && return false
    occursin(joinpath("julia", "stdlib", "v1."), file) && return false
    # Base's files have relative paths, as do the REPL's lines.
    return isabspath(file) || !isfile(joinpath(Sys.BINDIR, Base.DATAROOTDIR, "julia", "base", file))
end

function user_frame_at(address)
    frames = StackTraces.lookup(address)
    position = findfirst(is_users, frames)
    return position === nothing ? nothing : frames[position]
end

function user_frame(stack::Vector)
    @lock USER_FRAMES_LOCK for address in stack
        frame = address isa Ptr{Cvoid} ? get!(() -> user_frame_at(address), USER_FRAMES, address) : user_frame_at(address)
        frame === nothing || return frame
    end
    return nothing
end

source_of(frame::Union{Nothing,StackTraces.StackFrame}) = frame === nothing ? NO_SOURCE : Source(chopprefix(String(frame.file), "./"), frame.line)

user_source() = source_of(user_frame(backtrace()))
