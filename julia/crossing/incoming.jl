# Serving Python's calls to the user's Julia code. If Python is tracing, so do we, and hand back the program.

function serve_call(message::JsonObject)
    lender = LENDER[]
    # Only a trace that has called Python lends it values, so no other is in reach.
    reply = message["trace"] === nothing ? Frontend.untraced(plain_call, message) :
            lender !== nothing && lender.tape === Frontend.current_tape() ? traced_call(message, lender, BORROWER[]) :
            Frontend.untraced(traced_call, message, nothing, nothing)
    flush(stdout)
    return merge!(reply, news_for_python())
end

plain_call(message::JsonObject) =
    JsonObject("value" => invokelatest(encode_value, call_with(Decoder(nothing), message), nothing))

"`before` sees the function and its arguments first."
function call_with(decoder::Decoder, message::JsonObject, @nospecialize(before = Returns(nothing)))
    f, arguments = decode_value(decoder, message["callee"]), decode_value(decoder, message["arguments"])
    args, options = getfield(arguments, 1), getfield(arguments, 2)
    before(Any[f, arguments])
    result = nfields(options) == 0 ? invokelatest(f, args...) : invokelatest(Core.kwcall, options, f, args...)
    has_changed(decoder) && Frontend.refuse(
        "The Julia function $(Frontend.function_name(f)) writes into an argument, which is only a copy of Python's. " *
        "Work on a copy, and return it.", NO_SOURCE)
    return result
end

function traced_call(message::JsonObject, lender::Union{Nothing,Lender}, outer::Union{Nothing,Borrower})
    replayed = message["trace"]["replayed"]::Bool
    tape = Tape(; replayed, isolated=true)
    borrower = Borrower(tape, IdDict{Node,Int}(), outer === nothing ? 1 : outer.depth + 1, Set{Source}())
    generators, outputs = Pair{Any,Any}[], Node[]
    argument(number::Int, @nospecialize(array), is_array::Bool) = for_user(borrow(borrower, number, array), is_array)
    output(node::Node, is_array::Bool) = Any["traced", length(push!(outputs, node)) - 1, elements_of(node), is_array]
    origin(node::Node) = haskey(borrower.origins, node) ? Any["returned", borrower.origins[node]] :
                         Frontend.is_live(node) ? lend(lender::Lender, node, true) : Any["array", elements_of(node)]
    return @with BORROWER => borrower Frontend.recording_on(tape) do
        result = call_with(Decoder(argument), message, given -> replayed && watch_generators!(generators, given))
        value = invokelatest(encode_value, result, output, check_returned_object)
        tape.builder.source = NO_SOURCE
        program = IR.finish(IR.make_tuple(tape.builder, Traced[Frontend.operand_on(tape, node) for node in outputs]))
        JsonObject(
            "value" => value,
            "program" => IR.encode(program),
            "inputs" => Any[origin(node) for node in tape.operands],
            "decisions" => Int[i - 1 for i in eachindex(program.statements) if is_decision(program, i, borrower)],
            "draws" => any(has_drawn, generators),
        )
    end
end

@nospecializeinfer check_returned_object(@nospecialize(x)) = Frontend.holds_tracers(x) && Frontend.refuse(
    "A Julia function returns a $(nameof(typeof(x))) that holds traced values, which Python cannot see into. " *
    "Return them in a tuple, a named tuple or a dictionary.", NO_SOURCE)

"Whether a statement guards a branch or a size. Others guard against an error, such as a failed factorisation."
function is_decision(program::Program, position::Int, borrower::Borrower)
    (; op, args, source) = program.statements[position]
    op === :guard && !(source in borrower.python_guards) || return false
    tested = program.statements[args[1]]
    return !(tested.op === :equal && allequal(tested.args))  # as in `guard_success`
end

# Random numbers, which a replayed program must not freeze

"Note the state of the task's generator, and of those in `given` or in globals of `Main` or of the function's module."
function watch_generators!(states::Vector{Pair{Any,Any}}, given::Vector{Any})
    for home in unique(Module[Main, parentmodule(typeof(given[1]))]), name in (home in (Base, Core) ? Symbol[] : names(home; all=true))
        isdefined(home, name) && !Base.isdeprecated(home, name) && push!(given, getglobal(home, name))
    end
    push!(states, Pair{Any,Any}(current_task(), current_task().rngState0))
    foreach(x -> watch_generators!(states, x, 4), given)
    return true
end

@nospecializeinfer function watch_generators!(states::Vector{Pair{Any,Any}}, @nospecialize(x), depth::Int)
    if x isa AbstractRNG
        ismutable(x) && applicable(copy, x) && push!(states, Pair{Any,Any}(x, copy(x)))
    elseif x isa Union{Array,Memory} && eltype(x) <: AbstractRNG  # a `Dict` keeps its values in a `Memory`
        foreach(i -> isassigned(x, i) && watch_generators!(states, x[i], depth), eachindex(x))
    elseif depth > 0 && !(x isa Union{Frontend.Atom,AbstractArray,Tracer,Tape})
        foreach(i -> isdefined(x, i) && watch_generators!(states, getfield(x, i), depth - 1), 1:nfields(x))
    end
    return nothing
end

has_drawn((generator, state)::Pair{Any,Any}) = (generator isa Task ? generator.rngState0 != state : generator != state)::Bool

# What `pyjdiff.julia` asks for

const HAS_IMPORTED = Ref(false)

"Give `Main` the package's names, as far as the user has not taken them."
function import_into_main()
    HAS_IMPORTED[] && return
    exported = names(IR)
    is_free(name::Symbol) = !isdefined(Main, name) || getglobal(Main, name) === getglobal(IR, name)
    if all(is_free, exported)
        isdefined(Main, :PyJDiff) || Core.eval(Main, :(const PyJDiff = $IR))
        Core.eval(Main, :(using .PyJDiff))
    else
        foreach(name -> isdefined(Main, name) || Core.eval(Main, :(const $name = $(getglobal(IR, name)))), exported)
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
    projects = unique(String[dirname(dirname(pathof(IR))), message["folder"]::String])
    prepend!(filter!(!in(projects), LOAD_PATH), projects)
    union!(DEPOT_PATH, String[depot for depot in message["depots"]::Vector{Any}])
    return nothing
end
