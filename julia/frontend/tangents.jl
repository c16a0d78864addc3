# Gradients, tangents and cotangents are trees like their values, in which a part may be a `ZeroTangent()`.

"""
The gradient for a value with the shape of `tree`. A struct becomes a named tuple of its fields, in which whatever
is not differentiated is `nothing`. Elsewhere, an integer has a `ZeroTangent()`.
"""
assemble_gradient(tree::Tree, leaves::Vector{Any}) = assemble_gradient!(current_tape(), tree, reverse(leaves), false)

function assemble_gradient!(tape::MaybeTape, tree::Tree, remaining::Vector{Any}, in_struct::Bool)
    (; kind, model) = tree
    is_leaf(tree) && return pop!(remaining)
    kind === :cycle && return nothing
    kind === :static && return !in_struct && holds_integers(plain(model)) ? ZeroTangent() : nothing
    parts = Any[assemble_gradient!(tape, child, remaining, in_struct || kind === :struct) for child in tree.children]
    kind === :tuple && return tuple_of(tape, parts)
    kind === :list && return array_of(tape, common_type(parts), Int[model.second...], parts)
    return kind === :dict ? dictionary_of(tape, keytype(model.dictionary), model.keys, parts) : named_tuple_of(tape, fieldnames(model), parts)
end

holds_integers(x)::Bool = x isa Union{Integer,AbstractArray{<:Integer}} || (x isa Union{Tuple,NamedTuple,Array} && any(holds_integers, collect(Any, x)))

common_type(parts::Vector{Any}) = foldl(typejoin, Any[type_of(parts[i]) for i in eachindex(parts)]; init=Union{})

function dictionary_of(tape::MaybeTape, K::Type, names::Vector{Any}, parts::Vector{Any})
    dictionary = Dict{K,isempty(parts) ? Any : common_type(parts)}(zip(names, plain_values(parts)))
    for i in eachindex(names)
        set_element!(tape, dictionary.vals, Base.ht_keyindex(dictionary, names[i])::Int, parts[i])
    end
    return dictionary
end

"""
The parts of `x` at the leaves of `tree`, as in a gradient for it. `ZeroTangent()` and `nothing`
stand for any part, as does a field that a named tuple leaves out.
"""
function leaves_like(tree::Tree, x, what::String, found::Vector{Any}=Any[])
    (; kind, model, children), T, tape = tree, type_of(x), current_tape()
    (kind === :static || kind === :cycle) && return found
    (x === nothing || x isa ZeroTangent) && return append!(found, Any[ZeroTangent() for _ in leaf_trees(tree)])
    is_leaf(tree) && return push!(found, x)
    parts = fill!(Vector{Any}(undef, length(children)), nothing)
    if (kind === :named || kind === :struct) && !(T <: Union{Tuple,Array}) && !is_julias_number(T) && issubset(fieldnames(T), fieldnames(model))
        for i in 1:fieldcount(T)
            parts[Base.fieldindex(model, fieldname(T, i))] = field(tape, x, i)
        end
    elseif kind === :dict && x isa Dict && issubset(keys(x), model.keys)
        for i in eachindex(parts)
            slot = Base.ht_keyindex(x, model.keys[i])::Int
            slot > 0 && (parts[i] = element(tape, x.vals, slot))
        end
    elseif (kind === :tuple || kind === :list) && T <: Union{Tuple,AbstractArray} && length(plain(x)) == length(children)
        parts = T <: Tuple ? all_fields(tape, x) : elements_in(tape, x isa Array ? x : call_value(Any[collect, x]))
    else
        throw(ArgumentError("$what is a $T where it should have the $(length(children)) part(s) of its value."))
    end
    for i in eachindex(children)
        leaves_like(children[i], parts[i], what, found)
    end
    return found
end

# So that an update such as `x .- 0.1 .* dx` needs no special case.
const Operand = Union{Number,AbstractArray}
Broadcast.broadcastable(zero::ZeroTangent) = Ref(zero)
Base.show(io::IO, ::ZeroTangent) = print(io, "ZeroTangent()")
Base.iszero(::ZeroTangent) = true
Base.:-(zero::ZeroTangent) = zero
Base.:/(zero::ZeroTangent, ::Number) = zero
Base.:*(zero::ZeroTangent, ::Operand) = zero
Base.:*(::Operand, zero::ZeroTangent) = zero
for op in (:+, :-)
    @eval Base.$op(x::Operand, ::ZeroTangent) = x
    @eval Base.$op(::ZeroTangent, x::Union{Operand,ZeroTangent}) = x isa ZeroTangent ? x : $op(x)
end
