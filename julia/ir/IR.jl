"Programs: their types, statements and formats, the table of primitives, and the builder."
module IR

include("source.jl")
include("errors.jl")
include("limits.jl")
include("interrupts.jl")
include("types.jl")
include("program.jl")
include("traits.jl")
include("primitives.jl")
include("builder.jl")
include("broadcasting.jl")
include("printing.jl")
include("json.jl")
include("serialisation.jl")
include("code.jl")
include("opaque_calls.jl")

end
