# Exceptions on their way between the languages; `pyjdiff/_runtime/failures.py` is the other side.

"An exception from Python: the name of its `type`, and its `message` with the user's lines that it passed."
struct PythonError <: Exception
    type::String
    message::String
    "By which Python knows the original, should this reach it."
    number::Int
end

Base.showerror(io::IO, error::PythonError) = print(io, "Python ", error.type, ": ", error.message)

"`stack` is where the error was thrown, if that may be the user's code."
@nospecializeinfer function failure_reply(@nospecialize(error), stack::Vector=[])
    while error isa LoadError
        error = error.error
    end
    kind = error isa ProgramError ? error.kind : error isa OutOfMemoryError ? :memory :
           error isa InterruptException ? :interrupted : :julia
    frames = error isa Union{ProgramError,InterruptException} ? Source[] : first(user_lines(stack), MAX_FRAMES)
    return JsonObject(
        "error" => String(kind),
        "message" => text_of(error),
        "frames" => Any[Any[source.file, source.line] for source in frames],
        "number" => error isa PythonError ? error.number : nothing,
    )
end

@nospecializeinfer function text_of(@nospecialize(error))
    try
        return invokelatest(sprint, showerror, error)::String
    catch
        return "$(nameof(typeof(error))), whose message could not be made"
    end
end
