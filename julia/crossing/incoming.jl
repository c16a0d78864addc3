# Serving Python's calls to the user's Julia code. If Python is tracing, so do we, and hand back the program.

function serve_call(message::JsonObject)
    outgoing = OUTGOING[]
    # Only a trace that has called Python has sent it values, so no other is in reach.
    is_nested = message["trace"] !== nothing && outgoing !== nothing && outgoing.tape === current_tape()
    is_nested || isempty(CALLING_TRACES) || Frontend.untraced(check_untraced, given_in(message))
    reply = message["trace"] === nothing ? Frontend.untraced(plain_call, message) :
            is_nested ? traced_call(message, outgoing, INCOMING[]) : Frontend.untraced(traced_call, message, nothing, nothing)
    flush(stdout)
    Frontend.notice_rule_state()
    return merge!(reply, releases())
end

plain_call(message::JsonObject) =
    JsonObject("value" => invokelatest(encode_value, call_with(Decoder(nothing), message), nothing))

"Make the call in `message`."
function call_with(decoder::Decoder, message::JsonObject)
    f, tape = decode_value(decoder, message["callee"]), current_tape()
    args, options = all_fields(tape, decode_value(decoder, message["arguments"]))
    result = Frontend.call_value(Frontend.with_options(options, pushfirst!(all_fields(tape, args), f)))
    has_changed(decoder) && Frontend.refuse(
        "The Julia function $(Frontend.function_name(plain(f))) writes into an argument, which is only a copy of Python's. " *
        "Work on a copy, and return it.", NO_SOURCE)
    return result
end

"Add the objects of Julia's in an `encoded` value."
@nospecializeinfer function held_in!(found::Vector{Any}, @nospecialize(encoded))
    encoded isa Vector{Any} && length(encoded) > 1 || return found
    tag = encoded[1]
    tag == "julia" && return push!(found, @lock TABLES_LOCK HELD[encoded[2]::Int])
    tag in ("tuple", "list", "record", "dict") && foreach(parts -> foreach(part -> held_in!(found, part), parts::Vector{Any}), encoded[2:end])
    return found
end

given_in(message::JsonObject) = held_in!(held_in!(Any[], message["callee"]), message["arguments"])

"What the call in `message` can reach."
function reach_of(message::JsonObject)
    callee, arguments, given = message["callee"]::Vector{Any}, message["arguments"]::Vector{Any}, given_in(message)
    callee[2] == "include_in_main" && push!(given, Frontend.Summary(; unchecked=:include))
    callee[2] == "evaluate_in_main" && push!(given, invokelatest(summary_of_source, arguments[2][1][2][1]::String))
    return Frontend.reach_of(given)
end

function summary_of_source(source::String)
    syntax = Meta.parseall(source)
    summary, last = Frontend.Summary(), syntax isa Expr && length(syntax.args) == 2 ? syntax.args[2] : nothing
    # To name a function or to make one reads nothing.
    (Meta.isexpr(last, :->) || (last isa Symbol && isconst(Main, last) && getglobal(Main, last) isa Function)) && return summary
    import_into_main()
    return Frontend.note_syntax!(summary, Main, macroexpand(Main, Expr(:block, (syntax::Expr).args...)))
end

"""
Trace the call in `message`. If Python will replay it, the `watch` of the reply is a snapshot of the
state that its trace has read so far, and the `obstacle` is any reason why it must not.
"""
function traced_call(message::JsonObject, outgoing::Union{Nothing,OutgoingCall}, outer::Union{Nothing,IncomingCall})
    settings = message["trace"]::JsonObject
    replayed, is_tentative = settings["replayed"]::Bool, settings["tentative"]::Bool
    stored = outgoing !== nothing ? outgoing.tape.session : settings["stored"] === nothing ? Session() : held_value(settings["stored"]::Int)::Session
    new_tape() = Tape(; replayed, isolated=true, session=stored)
    tape = new_tape()
    replayed || is_tentative || return @with REPLAY => nothing trace_call(message, tape, outgoing, outer)
    reach = reach_of(message)
    known = settings["watch"] === nothing ? nothing : held_snapshot(settings["watch"]::Int)
    snapshot = known !== nothing && Frontend.is_unchanged(known) ? known : Snapshot()
    replay = Replay(; reach, snapshot, guards_domains=true)
    reply = try
        traced = @with REPLAY => replay trace_call(message, tape, outgoing, outer)
        is_tentative && any(entry -> Frontend.holds_nodes_of(tape, entry.subject), snapshot.entries) &&
            error("A traced value is stored where the next call would read it.")
        traced
    catch
        is_tentative && (Frontend.undo!(replay); Frontend.forget_nodes!(tape))  # Python calls again, with plain values
        rethrow()
    end
    replayed || return reply
    if settings["in_body"]::Bool && may_have_set_up(replay)
        # A body is traced only once. If a second call does the same and changes nothing, so will all others.
        first_read = splice!(snapshot.entries, replay.earlier+1:length(snapshot.entries))
        foreach(entry -> delete!(snapshot.subjects, entry.subject), first_read)
        again = Replay(; reach=reach_of(message), snapshot, guards_domains=true)
        tape = new_tape()
        second = @with REPLAY => again trace_call(message, tape, outgoing, outer)
        if !is_same_reply(reply, second) || !Frontend.is_unchanged(snapshot)
            foreach(Frontend.restore!, filter!(!Frontend.is_unchanged, first_read))
            return merge!(reply, JsonObject("watch" => nothing, "draws" => false, "obstacle" => "changes state in Julia that it reads"))
        end
        replay = again
    end
    draws = Frontend.has_drawn(replay)
    is_needed = snapshot !== known && (draws || !isempty(snapshot.entries) || !isempty(snapshot.logs))
    reply["watch"], reply["draws"], reply["obstacle"] = is_needed ? encode_value(snapshot, nothing) : nothing, draws, Frontend.obstacle(replay, tape)
    return reply
end

"Whether the call has changed state, and only such as no earlier call has read: a table of results, perhaps."
may_have_set_up(replay::Replay) =
    something(findfirst(!Frontend.is_unchanged, replay.snapshot.entries), 0) > replay.earlier && !Frontend.has_drawn(replay)

@nospecializeinfer function is_same_reply(@nospecialize(a), @nospecialize(b))::Bool
    a isa Elements && b isa Elements && return isequal(a.array, b.array)
    a isa Vector{Any} && b isa Vector{Any} && return length(a) == length(b) && all(i -> is_same_reply(a[i], b[i]), eachindex(a))
    a isa JsonObject && b isa JsonObject || return isequal(a, b)
    return IR.json_text(a["program"]) == IR.json_text(b["program"]) && is_same_reply(Any[a["value"], a["inputs"]], Any[b["value"], b["inputs"]])
end

"Whether the state in the snapshot that Python holds by `handle` is as it was."
is_unchanged(handle::Int) = Frontend.is_unchanged(held_snapshot(handle))

held_snapshot(handle::Int) = held_value(handle)::Snapshot
undo(message::JsonObject) = Frontend.undo!(held_snapshot(message["watch"]::Int))

"Source is run by Julia itself, which would take a traced value that has been stored for a constant."
function check_source(message::JsonObject, tape::Tape)
    name = (message["callee"]::Vector{Any})[2]
    name in ("evaluate_in_main", "include_in_main") || return
    reads_stored = name == "include_in_main" ? message["trace"]["stored"] !== nothing : !isempty(Frontend.holders_in(tape.session, reach_of(message)))
    reads_stored && Frontend.refuse("This Julia source may read a traced value that an earlier call has stored, and would drop its gradient. " *
                                    "Return that value from the function that computes it.", NO_SOURCE)
    return
end

function trace_call(message::JsonObject, tape::Tape, outgoing::Union{Nothing,OutgoingCall}, outer::Union{Nothing,IncomingCall})
    check_source(message, tape)
    incoming = IncomingCall(tape, IdDict{Node,Int}(), outer === nothing ? 1 : outer.depth + 1, Set{Source}())
    outputs = Node[]
    argument(number::Int, @nospecialize(array), is_array::Bool) = Frontend.value_of(receive_node(incoming, number, array), !is_array)
    output(node::Node, is_array::Bool) = Any["traced", length(push!(outputs, node)) - 1, elements_of(node), is_array]
    origin(node::Node) = haskey(incoming.origins, node) ? Any["returned", incoming.origins[node]] :
                         Frontend.is_live(node) ? send_node(outgoing::OutgoingCall, node, true) : Any["array", elements_of(node)]
    reply = @with INCOMING => incoming Frontend.recording_on(tape) do
        value = invokelatest(encode_value, call_with(Decoder(argument), message), output, check_returned_object)
        tape.builder.source = NO_SOURCE
        program = Frontend.program_of(tape, outputs)
        JsonObject(
            "value" => value,
            "program" => IR.encode(program),
            "inputs" => Any[origin(node) for node in tape.operands],
            "decisions" => Int[i - 1 for i in eachindex(program.statements) if is_decision(program, i, incoming)],
        )
    end
    # A later call of Python's trace must not take a value that this one has stored for a constant.
    outgoing === nothing && message["trace"]["stored"] === nothing && has_stored(tape, reach_of(message)) &&
        (reply["stored"] = encode_value(tape.session, nothing))
    return reply
end

"Whether the call that `tape` has recorded has left traced values in the state that it can `reach`."
function has_stored(tape::Tape, reach::Reach)
    Frontend.finds_hidden_state(reach) && return true
    names = [reach.variables; reach.logs]
    any(name -> Frontend.holds_nodes_of(tape, name), names) && return true
    return any(pair -> Frontend.holds_nodes_of(tape, pair.first), reach.objects) ||
           any(name -> Frontend.leads_to_nodes_of(tape, invokelatest(Frontend.global_value, name)), reach.logs)
end

@nospecializeinfer check_returned_object(@nospecialize(x)) = Frontend.leads_to_nodes_of(current_tape()::Tape, x) && Frontend.refuse(
    "A Julia function returns a $(nameof(type_of(x))) that holds traced values, which Python cannot see into. " *
    "Return them in a tuple, a named tuple or a dictionary.", NO_SOURCE)

"Whether a statement guards a branch or a size. Others guard against an error, such as a failed factorisation."
function is_decision(program::Program, position::Int, incoming::IncomingCall)
    (; op, args, source) = program.statements[position]
    op === :guard && !(source in incoming.python_guards) || return false
    return !Frontend.is_error_check(program.statements, program.statements[args[1]])
end

# What `pyjdiff.julia` asks for

const OUTPUT_FUNCTIONS = (:print, :println, :printstyled, :show, :display, :dump, :write, :format)

@nospecializeinfer is_output(@nospecialize(f)) =
    f isa Function && Frontend.is_library(parentmodule(f)) && (nameof(f) in OUTPUT_FUNCTIONS || parentmodule(f) === Base.CoreLogging)

"What a call that is `given` these objects may do that cannot be undone, or `nothing`. Python compiles no loop around such a call."
function effect_of(@nospecialize(given...))
    reach = Frontend.reach_of(Any[given...])
    isempty(reach.logs) || return "writes to `$(reach.logs[1].name)` in Julia"
    for (; name, method) in reach.unchecked
        Frontend.may_have_run(reach, method) && return "uses `$name` in Julia"
    end
    for name in reach.seen, groups in (reach.index.groups, reach.index.rules)
        name isa Core.TypeName && haskey(groups, name) || continue
        any(summary -> any(pair -> is_output(pair.first), summary.constants), groups[name].summaries) && return "may print"
    end
    return nothing
end

const HAS_IMPORTED = Ref(false)

"Give `Main` the package's names, as far as the user has not taken them."
function import_into_main()
    HAS_IMPORTED[] && return
    exported = names(PyJDiff)
    is_free(name::Symbol) = !isdefined(Main, name) || getglobal(Main, name) === getglobal(PyJDiff, name)
    if all(is_free, exported)
        isdefined(Main, :PyJDiff) || Core.eval(Main, :(const PyJDiff = $PyJDiff))
        Core.eval(Main, :(using .PyJDiff))
    else
        foreach(name -> isdefined(Main, name) || Core.eval(Main, :(const $name = $(getglobal(PyJDiff, name)))), exported)
    end
    HAS_IMPORTED[] = true
end

function evaluate_in_main(source::String, name::String)
    import_into_main()
    value = include_string(Main, source, name)
    return endswith(rstrip(source), ';') ? nothing : value
end

@nospecializeinfer property_of(@nospecialize(x), name::String) = getproperty(x, Symbol(name))

include_in_main(path::String) = (import_into_main(); Base.include(Main, path))

"Put a project on the load path. The package stays ahead of it, so that one which depends on it gets this copy."
function activate(message::JsonObject)
    projects = unique(String[dirname(dirname(pathof(PyJDiff))), message["folder"]::String])
    prepend!(filter!(!in(projects), LOAD_PATH), projects)
    union!(DEPOT_PATH, String[depot for depot in message["depots"]::Vector{Any}])
    return nothing
end
