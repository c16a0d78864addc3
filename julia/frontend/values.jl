# What the interpreter holds in place of a value that depends on the arguments of a trace. The user's code
# never sees one. An array or a mutable struct is always itself, and its shadows are kept in the `Session`.

abstract type Shadow end

"A number, and the statement that computes it."
mutable struct Scalar <: Shadow
    const value::Any
    const node::Node
    "Whether it is an integer or a boolean that a guard has fixed."
    is_decided::Bool
end
Scalar(value, node::Node) = Scalar(value, node, false)

"A tuple or an immutable struct with a shadow among its `fields`. In a captured loop it has no `value`."
mutable struct Aggregate <: Shadow
    const type::DataType
    const fields::Vector{Any}
    const value::Any
end

"The bits or the text of traced floats, which no statement computes."
mutable struct Derived <: Shadow
    const value::Any
    const sources::Vector{Node}
end

plain(x) = x isa Scalar ? x.value : x isa Aggregate ? x.value : x isa Derived ? x.value : x
plain_values(items::Vector{Any}) = Any[plain(items[i]) for i in eachindex(items)]

has_shadow(items::Vector{Any}) = any(i -> items[i] isa Shadow, eachindex(items))

"What `typeof` gives in the user's code."
type_of(x)::DataType = !(x isa Shadow) ? typeof(x) : x isa Aggregate ? x.type : x isa Staged ? x.dtype : x isa Hole ? x.dtype :
                       x isa Start ? Int64 : typeof(plain(x))

"What picks a method."
dispatch_type(x) = x isa Shadow ? type_of(x) : Core.Typeof(x)

# These take any array without being compiled for its type.
element_type(x::Union{Array,Memory}) = typeof(x).parameters[x isa Array ? 1 : 2]::Type
stored_count(x::Union{Array,Memory}) = x isa Memory ? getfield(x, :length)::Int : prod(shape_vector(x))
first_place(x::Union{Array,Memory}) = x isa Array ? getfield(x, :ref) : Core.memoryrefnew(x)
memory_of(x::Array) = getfield(getfield(x, :ref), :mem)::Memory
position_of(place) = Core.memoryrefoffset(place)::Int

function shape_vector(x)
    sizes = x isa Array ? getfield(x, :size) : x isa Number ? () : size(x)::Tuple
    shape = Vector{Int}(undef, nfields(sizes))
    for i in eachindex(shape)
        shape[i] = getfield(sizes, i)::Int
    end
    return shape
end

function element_at(x::Union{Array,Memory}, i::Int)
    place = Core.memoryrefnew(first_place(x), i, true)
    return Core.memoryref_isassigned(place, :not_atomic, true) ? Core.memoryrefget(place, :not_atomic, true) : UNSET
end

set_element_at!(x::Union{Array,Memory}, i::Int, value) = Core.memoryrefset!(Core.memoryrefnew(first_place(x), i, true), value, :not_atomic, true)

field_at(x, i::Int) = isdefined(x, i) ? getfield(x, i) : UNSET

function fields_of(x)
    x isa Aggregate && return x.fields
    fields = Vector{Any}(undef, nfields(x))
    for i in eachindex(fields)
        fields[i] = field_at(x, i)
    end
    return fields
end

"An array of this `shape` on the elements from `place` on."
array_at(place, shape::Ints) = new_struct(Array{typeof(place).parameters[2],length(shape)}, Any[place, (shape...,)])::Array
new_memory(T::Type, count::Int) = Core.memorynew(Memory{T}, count)::Memory
new_array(T::Type, shape::Ints) = array_at(Core.memoryrefnew(new_memory(T, prod(shape))), shape)
address_of(place) = Core.bitcast(Ptr{Cvoid}, getfield(place, :ptr_or_offset))

"Copy `count` numbers from one place in memory to another."
function copy_numbers!(to, from, count::Int)
    GC.@preserve to from Libc.memmove(address_of(to), address_of(from), count * Core.sizeof(typeof(to).parameters[2])::Int)
    return nothing
end

"A copy of an array of numbers, with this `shape`."
function copied(x::Union{Array,Memory}, shape::Ints=[stored_count(x)])
    result = new_array(element_type(x), shape)
    copy_numbers!(first_place(result), first_place(x), prod(shape))
    return result
end

"A vector of the one `number`."
boxed(number) = (vector = new_array(typeof(number), [1]); set_element_at!(vector, 1, number); vector::Vector)

"The value of `node` as an `Array` that shares its memory."
shaped(node::Node) = array_at(first_place(node.value), node.type.shape)

reversed_axes(x::Traced) = Primitives.permute(x, collect(rank_of(x)-1:-1:0))

"Julia's `reshape`, in which the first axis is the fastest."
function reshaped(x::Traced, shape::Ints)
    filter(!=(1), shape_of(x)) == filter(!=(1), shape) && return Primitives.reshape(x, shape)
    return reversed_axes(Primitives.reshape(reversed_axes(x), reverse(shape)))
end

flat(x::Traced) = reshaped(x, [prod(shape_of(x))])

"`shape` with trailing axes of size 1, up to `rank`: Julia broadcasts from the first axis."
padded(shape::Ints, rank::Int) = Int[i <= length(shape) ? shape[i] : 1 for i in 1:rank]
padded(x::Traced, rank::Int) = rank_of(x) == 0 ? x : Primitives.reshape(x, padded(shape_of(x), rank))

joined(parts::Vector{Traced}, axis::Int) =
    length(parts) == 1 ? parts[1] : Primitives.concatenate(IR.make_tuple(parts[1].builder, parts), axis)
