"""
    ZeroTangent()

A gradient that is known to be zero. It takes no statement and no memory. In sums and products it acts as zero.

```julia-repl
julia> dx, dy = grad((x, y) -> sum(x), [1.0], [2.0])[2]
([1.0], ZeroTangent())

julia> [2.0] .- 0.1 .* dy
1-element Vector{Float64}:
 2.0
```
"""
struct ZeroTangent end

"The gradient of a tuple. Elements that are absent from `parts` (zero-based) are zero."
struct TupleTangent
    parts::Dict{Int,Union{Traced,TupleTangent}}
end
TupleTangent(parts::Pair{Int}...) = TupleTangent(Dict{Int,Union{Traced,TupleTangent}}(parts...))

const Tangent = Union{ZeroTangent,Traced,TupleTangent}

part(tangent::TupleTangent, index::Int) = get(tangent.parts, index, ZeroTangent())

"The sum of two gradients. It may reuse `total`, so a tuple costs only its nonzero parts."
accumulate_tangent!(::ZeroTangent, addend::Union{Traced,TupleTangent}) = addend
accumulate_tangent!(total::Tangent, ::ZeroTangent) = total
accumulate_tangent!(total::Traced, addend::Traced) = total .+ addend
function accumulate_tangent!(total::TupleTangent, addend::TupleTangent)
    for (index, tangent) in addend.parts
        total.parts[index] = accumulate_tangent!(part(total, index), tangent)
    end
    return total
end

"An IR value as a gradient."
function to_tangent(x::Traced)::Tangent
    x.id == ZERO && return ZeroTangent()
    x.type isa ArrayType && return x
    tangent = TupleTangent()
    for index in 0:length(element_types(x))-1
        element = to_tangent(getindex(x, index))
        element isa ZeroTangent || (tangent.parts[index] = element)
    end
    return tangent
end

"A gradient as an IR value of `type`."
from_tangent(builder::Builder, ::ZeroTangent, type::IRType) = symbolic_zero(builder, type)
from_tangent(::Builder, tangent::Traced, ::ArrayType) = tangent
function from_tangent(builder::Builder, tangent::TupleTangent, type::TupleType)
    parts = Traced[
        from_tangent(builder, part(tangent, i - 1), t) for (i, t) in enumerate(type.elements)
    ]
    return make_tuple(builder, parts)
end

"Give a rule's result the shape and dtype of its argument, undoing any broadcast."
function project(gradient::Traced, type::ArrayType)
    gradient.id != ZERO && gradient.type == type && return gradient
    shape = broadcast_shapes(shape_of(gradient), type.shape)
    extra = length(shape) - length(type.shape)
    axes = Int[i - 1 for i in eachindex(shape) if i <= extra || shape[i] != type.shape[i-extra]]
    gradient = broadcast_to(gradient, shape)
    isempty(axes) || (gradient = reshape(reduce_sum(gradient, axes), type.shape))
    return cast(gradient, type.dtype)
end

"The gradient of a tuple whose elements at `positions` have the gradients `values`."
function tangent_at(positions::Ints, values::Vector{Traced})
    tangent = TupleTangent()
    for (position, value) in zip(positions, values)
        value.id == ZERO || (tangent.parts[position-1] = value)
    end
    return tangent
end

"The positions, from 1, of the parts of `dy` that are not zero."
seeded_positions(dy::TupleTangent) = sort!(Int[index + 1 for index in keys(dy.parts)])

parts_at(builder::Builder, dy::TupleTangent, positions::Ints, types::Vector{IRType}) =
    Traced[from_tangent(builder, part(dy, i - 1), types[i]) for i in positions]

"A tangent for each of `count` operands: `values` at `positions`, and zero elsewhere."
function spread_tangents(count::Int, positions::Ints, values::Vector{Traced})
    tangents = Tangent[ZeroTangent() for _ in 1:count]
    tangents[positions] = Tangent[to_tangent(value) for value in values]
    return tangents
end
