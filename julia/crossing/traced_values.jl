# Traced values that one language sends to the other. The callee makes each an input of a program of
# its own, and returns that program with the origin of every input.

"A call to Python during a trace. A node's number is its position among those `sent`."
struct OutgoingCall
    tape::Tape
    sent::Vector{Node}
end

"A call from Python during a trace. `origins` has Python's number for each operand of the tape that it sent."
struct IncomingCall
    tape::Tape
    origins::IdDict{Node,Int}
    "How many such calls are open, this one included."
    depth::Int
    "The lines of the guards that Python has recorded, and so has found no fault with."
    python_guards::Set{Source}
end

const OUTGOING = ScopedValue{Union{Nothing,OutgoingCall}}(nothing)
const INCOMING = ScopedValue{Union{Nothing,IncomingCall}}(nothing)

elements_of(node::Node) = Elements(Frontend.shaped(node))

send_node(outgoing::OutgoingCall, node::Node, is_array::Bool) = Any["traced", length(push!(outgoing.sent, node)), elements_of(node), is_array]

@nospecializeinfer function constant_of(@nospecialize(array::Array))
    Frontend.is_dtype(eltype(array)) || Frontend.refuse_type(typeof(array))
    return Frontend.constant(vec(array), Frontend.shape_vector(array))
end

@nospecializeinfer function receive_node((; tape, origins)::IncomingCall, number::Int, @nospecialize(array::Array))
    node = constant_of(array)
    origins[node] = number
    return Frontend.input_node(tape, node)
end

nesting_of(tape::Union{Nothing,Tape}) = tape === nothing ? 0 : 1 + nesting_of(tape.parent)
outermost(tape::Tape) = tape.parent === nothing ? tape : outermost(tape.parent)

"The traces that have called Python, by number. Until one ends, Python's tracers from it are not plain values."
const CALLING_TRACES = IdDict{Tape,Int}()

trace_number(tape::Tape) = @lock TABLES_LOCK get!(() -> Threads.atomic_sub!(HANDLES, 1), CALLING_TRACES, outermost(tape))

"What Python can let go of: functions, and the tapes of traces that have ended."
function releases()
    @lock TABLES_LOCK begin
        ended = Any[pop!(CALLING_TRACES, tape) for tape in collect(keys(CALLING_TRACES)) if !tape.is_open]
        return JsonObject("release" => splice!(RELEASED, eachindex(RELEASED)), "ended" => ended)
    end
end

"Refuse a call on `values` that lead to what a trace is differentiating, if Python makes it outside that trace."
function check_untraced(values::Vector{Any})
    tapes = @lock TABLES_LOCK Tape[tape for tape in keys(CALLING_TRACES) if tape.is_open]
    any(tape -> holds_shadows(tape, values), tapes) && Frontend.refuse_foreign()
    return nothing
end
