# `opaque(operands...; call)` is the tuple of arrays that a Julia function returns. No pass sees into
# it, and it has no derivative.

mutable struct Opaque
    const name::String
    "From a `Vector{Any}` of arrays to one of arrays and numbers, or to `nothing` if its result has changed form."
    const f::Function
    const inputs::Vector{IRType}
    const outputs::Vector{IRType}
    "Why it has no derivative, if there is more to say than that it has no rule."
    const why::String
    "What stands for it in JSON. It is random, so that a saved program finds no stranger in another process."
    const id::Int
end

"Those that have been written to JSON, which may come back at any time."
const SERIALISED_OPAQUES = Dict{Int,Opaque}()

"Recent ones. Programs compare them by identity, so making an equal one again would miss every cache."
const RECENT_OPAQUES = Dict{Any,Opaque}()
const MAX_RECENT_OPAQUES = 1024

"The `Opaque` for `f`, which is the same for an equal `key` and equal types."
function interned_opaque(@nospecialize(key), name::String, @nospecialize(f), inputs::Vector{IRType}, outputs::Vector{IRType}, why::String)
    @lock WORKSPACE.lock begin
        length(RECENT_OPAQUES) < MAX_RECENT_OPAQUES || empty!(RECENT_OPAQUES)
        id = Int(hash(time_ns(), hash(getpid(), hash(length(RECENT_OPAQUES)))) >> 12)
        return get!(() -> Opaque(name, f, inputs, outputs, why, id), RECENT_OPAQUES, Any[key, TupleType(inputs), TupleType(outputs), why])
    end
end

param_text(call::Opaque) = call.name
encode_param(call::Opaque) = (SERIALISED_OPAQUES[call.id] = call).id

opaque_of(call::Opaque) = call
function opaque_of(id::Int)
    @expect haskey(SERIALISED_OPAQUES, id) "the program calls a Julia function of another process; trace it again in this one"
    return SERIALISED_OPAQUES[id]
end

function opaque_type(operands::Vector{IRType}, params::Vector{Any})
    call = opaque_of(params[1])
    @expect operands == call.inputs "$(call.name) is applied to the wrong types"
    return TupleType(call.outputs)
end

rewrite(:opaque) do builder, args, params, _
    params[1] isa Int ? emit(builder, :opaque, args, Any[opaque_of(params[1])]) : nothing
end

function opaque_gradients(builder::Builder, args::Vector{Traced}, params::Vector{Any}, wanted::Mask, ::TupleTangent)
    (; name, why) = params[1]::Opaque
    message = isempty(why) ? missing_rule_text(name, String[string(x.type) for x in args], findfirst(wanted); typed=false) : why
    throw(ProgramError(:no_rule, message, builder.source))
end

narrow_opaque(params::Vector{Any}, used::Mask) =
    Narrowed(fill(true, length((params[1]::Opaque).inputs)), fill(true, length(used)), params)

declare_control(:opaque, opaque_type, Union{Int,Opaque}; gradients=opaque_gradients, batch=batch_by_scan, narrow=narrow_opaque)
push!(FALLIBLE, :opaque)

"The function of an `opaque` that stands for the gradient of an argument without a rule."
struct MissingRule <: Function
    message::String
    source::Source
end
(rule::MissingRule)(::Vector{Any}) = throw(ProgramError(:no_rule, rule.message, rule.source))

"Throw if `gradient` stands for a missing rule."
function check_not_missing(gradient::Traced)
    op_of(gradient) === :getindex && op_of(operand(gradient, 1)) === :opaque || return
    f = (params_of(operand(gradient, 1))[1]::Opaque).f
    f isa MissingRule && f(Any[])
    return
end
