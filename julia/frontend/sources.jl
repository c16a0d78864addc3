# The user's lines: those of compiled code, which are on the stack, and those that are being interpreted.

const PACKAGE_FOLDER = dirname(@__DIR__)

"The user's calls at each instruction address that has been looked up, innermost first."
const FRAMES = Dict{Ptr{Cvoid},Vector{StackTraces.StackFrame}}()
const FRAMES_LOCK = ReentrantLock()

function is_users(call::StackTraces.StackFrame)
    file = String(call.file)
    (call.from_c || call.line < 0 || startswith(file, PACKAGE_FOLDER) || occursin(joinpath("julia", "stdlib", "v1."), file)) && return false
    # Base's files have relative paths, as do the REPL's lines.
    return isabspath(file) || !isfile(joinpath(Sys.BINDIR, Base.DATAROOTDIR, "julia", "base", file))
end

look_up(address) = filter(is_users, StackTraces.lookup(address))
frames_at(address) = address isa Ptr{Cvoid} ? @lock(FRAMES_LOCK, get!(() -> look_up(address), FRAMES, address)) : look_up(address)

# Source from Python is named like `<julia-1>`, which compiled code takes for a relative path.
source_of(frame::StackTraces.StackFrame) = Source(replace(String(frame.file), "./<" => "<"), frame.line)

"The user's lines in a backtrace, innermost first."
user_lines(stack::Vector) = unique!(Source[source_of(call) for address in stack for call in frames_at(address)])

"The line that is being interpreted, or else the one that has called this package."
function user_source()
    tape = current_tape()
    tape !== nothing && tape.builder.source !== NO_SOURCE && return tape.builder.source
    return get(user_lines(backtrace()), 1, NO_SOURCE)
end

const MAX_FRAMES = 8

"Throw `error` with these `lines` in its backtrace, as they would be had Julia run the code itself."
function throw_from(error, lines::Vector{Source})
    call = Any[throw, error]
    for (; file, line) in first(lines, MAX_FRAMES)
        call = Any[Core.eval, Base.__toplevel__, Expr(:block, LineNumberNode(line, file), Expr(:call, map(QuoteNode, call)...))]
    end
    call[1](call[2:end]...)
end
