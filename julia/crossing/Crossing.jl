"Calls between Python and the user's Julia code, in both directions. `pyjdiff/_ext/julia` is the other side."
module Crossing

# Most code here handles values of any type. Guessing at their methods would only slow compilation.
Base.Experimental.@max_methods 1

using Base: @nospecializeinfer
using Base.ScopedValues: ScopedValue, @with
using Random: Xoshiro, default_rng

import ..PyJDiff, ..IR, ..Passes, ..CPU, ..Frontend
using ..IR: Ints, JsonObject, NO_SOURCE, Program, ProgramError, Source, Traced
using ..Primitives: ZeroTangent
using ..CPU: Address
using ..Frontend: MAX_FRAMES, Node, REPLAY, Reach, Replay, Session, Shadow, Snapshot, Tape, all_fields, current_tape, holds_shadows, node_of,
    plain, type_of, user_lines

include("messages.jl")
include("failures.jl")
include("conversations.jl")
include("libpython.jl")
include("values.jl")
include("traced_values.jl")
include("incoming.jl")
include("outgoing.jl")

end
