# Calling Python from Julia. During a trace Python traces too, and its program joins the tape.

"""
    pyfunction(module_name, name) -> f

The Python function `name` of a module, such as `pyfunction("model", "loss")`. It can be called on
arrays and numbers, in tuples, named tuples and dictionaries, and differentiated like a Julia function.

Python starts at the first use: the executable in `PYJDIFF_PYTHON`, else the one on `PATH`. pyjdiff
must be installed in it. It finds modules as `python -c` does, in the current folder too.

```julia
python_norm = pyfunction("numpy.linalg", "norm")
grad(python_norm, [0.0, 2.0])  # (2.0, ([0.0, 1.0],))
```
"""
function pyfunction(module_name::AbstractString, name::AbstractString)
    f = PyFunction(Any["global", String(module_name), String(name)], "$module_name.$name")
    # A package may keep one in a constant, and must compile without Python.
    Base.generating_output() || ask_python(JsonObject("callee" => f.address, "arguments" => nothing))
    return f
end

function ask_python(callback::JsonObject, outgoing::Union{Nothing,OutgoingCall}=nothing)
    conversation = CONVERSATION[]
    merge!(callback, releases())
    outcome = @with OUTGOING => outgoing conversation === nothing ? enter_python(callback) : call_back(conversation, callback)
    haskey(outcome, "error") && throw(PythonError(outcome["error"], outcome["message"], outcome["number"]))
    return outcome["result"]::JsonObject
end

@nospecializeinfer (f::PyFunction)(@nospecialize(args...); options...) = Frontend.untraced(call_python, f, args, values(options))

# What Python closes over may be traced, so even a call on plain values is.
push!(Frontend.CALLS_PYTHON, PyFunction.name, typeof(pyfunction).name)

Frontend.add_rule((PyFunction, pyfunction); serves=:all) do context, call
    context isa Tape || Frontend.cannot_stage()
    given = Frontend.positional(call)
    given[1] === pyfunction && return Frontend.natively(context, call)
    return call_python(given[1], Frontend.tuple_of(context, given[2:end]), Frontend.has_keywords(call) ? call[2] : (;))
end

@nospecializeinfer function call_python(f::PyFunction, @nospecialize(args), @nospecialize(options))
    tape = current_tape()
    (replay = REPLAY[]) === nothing || (replay.calls_python = true)
    outgoing = tape === nothing ? nothing : OutgoingCall(tape, Node[])
    traced(node::Node, is_array::Bool) = send_node(outgoing::OutgoingCall, node, is_array)
    arguments = Any["tuple", Any[encode_value(args, traced), encode_value(options, traced)]]
    callback = JsonObject("callee" => f.address, "arguments" => arguments, "trace" => tape === nothing ? nothing : trace_settings(tape))
    reply = try
        GC.@preserve f args options ask_python(callback, outgoing)
    catch
        Frontend.note_thrown()
        rethrow()
    end
    return decode_value(Decoder(outgoing === nothing ? nothing : inline_reply(f, outgoing, reply)), reply["value"])
end

function trace_settings(tape::Tape)
    incoming = INCOMING[]
    return JsonObject(
        "number" => trace_number(tape),
        "replayed" => tape.replayed,
        "derivatives" => nesting_of(tape) - (incoming === nothing ? 0 : incoming.depth),
        # A rule that cannot be traced is called on plain values, so its refusal must spoil nothing.
        "tentative" => tape.rule_depth > 0,
    )
end

"Add Python's program to the tape, and return the function that gives each traced leaf of its result."
function inline_reply(f::PyFunction, (; tape, sent)::OutgoingCall, reply::JsonObject)
    reply["unrepeatable"] === nothing || Frontend.refuse("$(f.name) $(reply["unrepeatable"]), so it is not one fixed program.")
    incoming, program = INCOMING[], IR.decode_program(reply["program"]::JsonObject)
    inputs = map(reply["inputs"]::Vector{Any}) do origin::Vector{Any}
        origin[1] == "returned" ? sent[origin[2]::Int] :
        origin[1] == "array" ? constant_of((origin[2]::Elements).array) :
        receive_node(incoming::IncomingCall, origin[2]::Int, (origin[3]::Elements).array)
    end
    Frontend.tape_for(Vector{Node}(inputs))
    incoming === nothing || union!(incoming.python_guards, Source[s.source for s in program.statements if s.op === :guard])
    outputs = Passes.outputs_of(tape.builder, program, Traced[Frontend.operand_on(tape, node) for node in inputs])
    return function (position::Int, @nospecialize(array), is_array::Bool)
        Frontend.value_of(Frontend.node_on(tape, outputs[position+1], constant_of(array).value), !is_array)
    end
end
