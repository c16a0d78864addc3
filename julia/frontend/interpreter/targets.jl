# What a call with certain types leads to: Julia's method, and what this package has in its place.

"What a rule returns for a call that it leaves to the method."
struct Declined end
const DECLINED = Declined()

"""
`apply(context, call)` gives the value of a call of a library's function, whose function comes first in `call`.
It serves `:traced` calls outside captured loops, `:staged` calls inside them, `:both`, or `:all` calls, even on plain values.
"""
struct Rule
    signature::Type
    apply::Function
    serves::Symbol
end

const RULES = IdDict{Core.TypeName,Vector{Rule}}()

"The rules of the standard libraries that this package does not load, by the names of the library and the function."
const NAMED_RULES = Dict{Tuple{Symbol,Symbol},Rule}()

callee_name(F) = (Base.unwrap_unionall(F)::DataType).name

"Give the `functions` a rule for these argument `types`, with or without keywords."
function add_rule(apply::Function, functions::Tuple, types::Type=Tuple; serves::Symbol=:traced)
    for f in functions
        F = f isa Type ? f : typeof(f)
        push!(get!(Vector{Rule}, RULES, callee_name(F)), Rule(Tuple{F,types.parameters...}, apply, serves))
    end
end

"""
    substitute(f, args...)

Julia code that is interpreted in place of a library's function when the call is traced, since that function is
foreign, takes shortcuts that lose gradients, or works on the bits of floats.
"""
function substitute end

"The same, inside captured loops only."
function staged_substitute end

@kwdef mutable struct Target
    const generation::UInt
    const types::Vector{Any}
    const match::Union{Nothing,Core.MethodMatch}
    const body::Union{Nothing,Body}
    "The positions in the call of the values that may lead to state, by their contents or their methods."
    const open::Ints = Int[]
    const has_user_rules::Bool = false
    "For a function of numbers, how it is written in primitives."
    const form::Any = nothing
    const rules::Vector{Rule} = Rule[]
    const has_substitute::Bool = false
    const has_staged_substitute::Bool = false
    "Whether Julia itself should make the call when its arguments are plain, and how often it has been interpreted."
    is_native::Bool = false
    calls::Int = 0
    is_foldable::Union{Nothing,Bool} = nothing
end

function is_closed(index::CodeIndex, name::Core.TypeName)
    return get!(index.is_closed, name) do
        reach = reach_of(Any[name.wrapper])
        isempty(reach.variables) && isempty(reach.logs) && isempty(reach.objects) && !finds_hidden_state(reach)
    end
end

function is_closed_type(index::CodeIndex, T)
    T <: Union{Type,String,Symbol} || (isbitstype(T) && !holds_pointer(T)) || return false
    return all(name -> is_closed(index, name), names_in!(Core.TypeName[], T))
end

holds_pointer(T)::Bool = isbitstype(T) && (T <: Ptr || any(holds_pointer, collect(Any, fieldtypes(T))))

function body_for(index::CodeIndex, match::Union{Nothing,Core.MethodMatch})
    (match === nothing || !(is_generated(match.method) || isdefined(match.method, :source))) && return nothing
    body = is_generated(match.method) ? body_of(match) : get!(() -> body_of(match), index.bodies, match.method)
    return body === nothing || needs_compiler(body) ? nothing : body
end

function new_target(index::CodeIndex, types::Vector{Any}, signature)
    match, has_keywords = matching_method(signature), types[1] === typeof(Core.kwcall) && length(types) > 2
    positional = has_keywords ? types[3:end] : types
    F = positional[1]
    own = Base.isType(F) ? F.parameters[1] : F
    has_user_rules = own isa Union{DataType,UnionAll} && haskey(index.rules, callee_name(own)) &&
                     (has_keywords || any(is_users, methods_matching(Tuple{typeof(user_rule),F,Any,positional[2:end]...})))
    body, open = body_for(index, match), Int[i for i in eachindex(types) if !is_closed_type(index, types[i])]
    is_native = match === nothing || body === nothing || !body.is_simple || is_compiled(match)
    # The user may declare a primitive of their own, but their method of a library's function is interpreted.
    has_form = match !== nothing && Base.issingletontype(F) && !has_keywords && is_users(match.method) != is_library(F.name.module)
    form = has_form ? form_for(F.instance, types[2:end]) : nothing
    if match === nothing || is_users(match.method)
        return Target(; index.generation, types, match, body, open, has_user_rules, form, is_native)
    end
    name, call = callee_name(F), Tuple{positional...}
    rules = Rule[]
    for rule in get(RULES, name, Rule[])
        call <: rule.signature && push!(rules, rule)
    end
    named = get(NAMED_RULES, (nameof(Base.moduleroot(name.module)), plain_name(name)), nothing)
    named === nothing || push!(rules, named)
    has_method(f) = matching_method(has_keywords ? Tuple{types[1],types[2],typeof(f),positional...} : Tuple{typeof(f),types...}) !== nothing
    return Target(;
        index.generation, types, match, body, open, has_user_rules, form, rules, is_native=is_native || form !== nothing,
        has_substitute=has_method(substitute), has_staged_substitute=has_method(staged_substitute))
end

"The target of `call`, which is most often that of the last call from the same `step`."
function target_of(call::Vector{Any}, step::Union{Nothing,Step})::Target
    last = step === nothing ? nothing : step.target
    last isa Target && last.generation == CPU.generation() && has_types(call, last.types) && return last
    types = Any[dispatch_type(call[i]) for i in eachindex(call)]
    signature = Tuple{types...}
    target = @lock CODE_LOCK begin
        index = code_index()
        known = get(index.targets, signature, nothing)
        known === nothing ? (index.targets[signature] = invokelatest(new_target, index, types, signature)) : known
    end
    step === nothing || (step.target = target)
    return target
end

function has_types(call::Vector{Any}, types::Vector{Any})
    length(call) == length(types) || return false
    for i in eachindex(call)
        x, T = call[i], types[i]
        (x isa Type ? Base.isType(T) && (T::DataType).parameters[1] === x : type_of(x) === T) || return false
    end
    return true
end

"The target of `invoke(f, chosen, args...)`, where `call` has the function and the arguments."
function invoked_target(call::Vector{Any}, chosen)
    types = Any[dispatch_type(call[i]) for i in eachindex(call)]
    method = chosen isa Method ? chosen : which(Base.rewrap_unionall(Tuple{types[1],Base.unwrap_unionall(chosen).parameters...}, chosen))
    Tuple{types...} <: method.sig || throw(TypeError(:invoke, "argument type error", method.sig, Tuple{types...}))
    match = match_of(method, Tuple{types...})
    return @lock CODE_LOCK Target(; generation=CPU.generation(), types, match, body=body_for(code_index(), match))
end
