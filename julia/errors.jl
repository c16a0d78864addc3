"""
A fault in a user's program. `kind` picks the exception that Python raises: `:no_rule`,
`:undefined`, `:malformed`, `:index` or `:guard`.
"""
struct ProgramError <: Exception
    kind::Symbol
    message::String
    source::Source
end

function Base.showerror(io::IO, error::ProgramError)
    print(io, error.message)
    error.source === NO_SOURCE || print(io, "\n  at ", error.source)
end

@noinline malformed(message::String) = throw(ProgramError(:malformed, message, NO_SOURCE))

"Reject an ill-typed program. The executor trusts types, so these checks keep memory safe."
macro expect(condition, message)
    return :($(esc(condition)) || malformed($(esc(message))))
end
