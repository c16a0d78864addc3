# How a call is made: by Julia itself if it can reach nothing traced, by a rule, or by interpreting its method.

"One call that is being interpreted."
mutable struct Frame
    const target::Target
    const call::Vector{Any}
    const registers::Vector{Any}
    pc::Int
    caller::Union{Nothing,Frame}
    depth::Int
    "The innermost line of the user's when it began."
    source::Source
    "For each loop that it is in, by its head, how far that has come."
    progress::Union{Nothing,Dict{Int,Any}}
end

function Frame(context, target::Target, call::Vector{Any})
    body = target.body::Body
    registers, fixed = copy(body.registers), body.arguments - body.has_rest
    copyto!(registers, 1, call, 1, fixed)
    body.has_rest && (registers[fixed+1] = tuple_of(context, call[fixed+1:end]))
    parameters = (target.match::Core.MethodMatch).sparams
    for i in 1:length(parameters)
        parameters[i] isa TypeVar || (registers[first_parameter(body)+i-1] = parameters[i])
    end
    return Frame(target, call, registers, 1, nothing, 0, NO_SOURCE, nothing)
end

"A plain call is interpreted this often before Julia compiles it, which takes far longer than one interpretation."
const MAX_PLAIN_INTERPRETATIONS = 32

"Have Julia make `call`, on the plain values."
function natively(tape::Tape, call::Vector{Any})
    args, scope = Vector{Any}(undef, length(call) - 1), tape.session.scope
    for i in eachindex(args)
        args[i] = plain(call[i+1])
    end
    return scope === nothing ? plain(call[1])(args...) : in_scope(scope, plain(call[1]), args)
end

"The same for a call on traced values, whose errors no guard foresees."
function on_values(tape::Tape, call::Vector{Any})
    try
        return natively(tape, call)
    catch
        note_thrown()
        rethrow()
    end
end

note_thrown() = ((replay = REPLAY[]) === nothing || (replay.has_thrown = true); nothing)

has_keywords(call::Vector{Any}) = call[1] === Core.kwcall && length(call) > 2

"The function and the positional arguments of `call`."
positional(call::Vector{Any}) = has_keywords(call) ? call[3:end] : call

"The keyword `name` of `call`, or `default`."
function keyword(context, call::Vector{Any}, name::Symbol, default)
    position = has_keywords(call) ? Base.fieldindex(type_of(call[2]), name, false) : 0
    return position == 0 ? default : field(context, call[2], position)
end

keyword_names(call::Vector{Any}) = has_keywords(call) ? collect(Symbol, fieldnames(type_of(call[2]))) : Symbol[]

with_substitute(f, call::Vector{Any}) = insert!(copy(call), has_keywords(call) ? 3 : 1, f)

"The value of `call`, or the `Frame` that will compute it."
function dispatch(tape::Tape, call::Vector{Any}, step::Union{Nothing,Step}=nothing)
    call[1] isa Core.Builtin && return call_builtin(tape, call)
    target, is_traced = target_of(call, step), has_shadow(call)
    for rule in target.rules
        rule.serves === :all && (value = rule.apply(tape, call)) !== DECLINED && return value
    end
    target.match === nothing && !(call[1] isa Core.OpaqueClosure) && return natively(tape, call)
    if !is_traced
        is_special = target.has_user_rules || target.has_substitute || any(rule -> rule.serves !== :staged, target.rules)
        # To look through all that the arguments hold may take longer than to interpret a short method.
        is_short = !is_special && target.body !== nothing && target.body.is_simple
        is_traced = !isempty(target.open) && (is_short || holds_shadows(tape, call[target.open], true))
        is_traced && is_short && return Frame(tape, target, call)
        if !is_traced
            target.is_native |= (target.calls += 1) > MAX_PLAIN_INTERPRETATIONS
            return target.is_native || is_special ? natively(tape, call) : Frame(tape, target, call)
        end
    end
    target.has_user_rules && (value = call_with_rule(tape, call)) !== DECLINED && return value
    target.form === nothing || (value = apply_form(tape, target.form, call)) === DECLINED || return value
    for rule in target.rules
        (rule.serves === :traced || rule.serves === :both) && (value = rule.apply(tape, call)) !== DECLINED && return value
    end
    target.has_substitute && return dispatch(tape, with_substitute(substitute, call))
    if target.body === nothing
        release!(tape, call, "is passed to code that cannot be read")
        return natively(tape, call)
    end
    # Base works on bits and text in ways that are not worth following.
    if !target.body.is_users && any(i -> call[i] isa Derived, eachindex(call)) &&
       all(i -> call[i] isa Derived || (!(call[i] isa Shadow) && !(i in target.open)), eachindex(call))
        return derived(tape, on_values(tape, call), foldl(add_nodes!, call; init=Node[]))
    end
    return Frame(tape, target, call)
end

"The same inside a captured loop, where nothing may run that has an effect."
function dispatch(path::Path, call::Vector{Any}, step::Union{Nothing,Step}=nothing)
    call[1] isa Core.Builtin && return call_builtin(path, call)
    target = target_of(call, step)
    target.match === nothing && throw(Throws())
    target.has_user_rules && cannot_stage()
    if target.form !== nothing
        has_shadow(call) || return call[1](call[2:end]...)
        (value = apply_form(path, target.form, call)) === DECLINED || return value
    end
    for rule in target.rules
        rule.serves !== :traced && (value = rule.apply(path, call)) !== DECLINED && return value
    end
    target.has_staged_substitute && return dispatch(path, with_substitute(staged_substitute, call))
    if isempty(target.open) && !has_shadow(call)
        is_due = target.body === nothing || !target.body.is_simple || target.has_substitute || (target.calls += 1) > MAX_PLAIN_INTERPRETATIONS
        is_due && target.is_foldable === nothing && (target.is_foldable = is_foldable(Tuple{target.types...}))
        target.is_foldable === true && return call[1](call[2:end]...)
    end
    target.has_substitute && return dispatch(path, with_substitute(substitute, call))
    return target.body === nothing ? cannot_stage() : Frame(path, target, call)
end
