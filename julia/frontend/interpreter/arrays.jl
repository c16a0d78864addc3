# Between values and statements: numbers, arrays, and Base's and LinearAlgebra's wrappers of them.

const Triangular = Union{LowerTriangular,UpperTriangular,UnitLowerTriangular,UnitUpperTriangular}
const SelfAdjoint = Union{Symmetric,Hermitian}
"Each element of these is one of their parent's, which is their first field."
const Rearranged = Union{SubArray,Base.ReshapedArray,Adjoint,Transpose,PermutedDimsArray}

"Whether `traced` takes values of type `T` whole."
function is_whole(T)::Bool
    is_dtype(T) && return true
    T isa DataType && T <: AbstractArray && is_dtype(eltype(T)) || return false
    T <: Union{Array,BitArray,AbstractRange} && return is_library(T.name.module)
    return T <: Union{Rearranged,Triangular,SelfAdjoint,Diagonal} && is_whole(fieldtype(T, 1)) && (!(T <: SubArray) || has_plain_indices(T))
end

has_plain_indices(T::DataType) = all(is_index_type, collect(Any, (fieldtype(T, :indices)::DataType).parameters))

is_index_type(T) = T <: Union{Integer,Colon,Base.Slice{Base.OneTo{Int}},CartesianIndex} ||
                   (T <: Union{Array,BitArray,OrdinalRange,CartesianIndices} && eltype(T) <: Union{Integer,CartesianIndex})

"Whether `shade!` takes arrays of type `T`."
is_writeable(T)::Bool = is_whole(T) && (T <: Array || (T <: Rearranged && is_writeable(fieldtype(T, 1))))

"A copy of the plain numbers in `array`, which is that of its last use if its `memory` has not changed since."
function constant_operand(tape::Tape, array::Union{Array,Memory}, shape::Ints, memory=array)::Traced
    previous = get(tape.copies, objectid(memory), nothing)::Union{Nothing,Node}
    is_same = previous !== nothing && previous.type.shape == shape && same_elements(previous.value, array_at(first_place(array), [prod(shape)]))
    return operand_on(tape, is_same ? previous : (tape.copies[objectid(memory)] = constant(copied(array), shape)))
end

constant_operand(tape::Tape, array::Array) = constant_operand(tape, array, shape_vector(array))

"Which entries of an `n` by `n` matrix lie on the diagonals from `low` to `high`."
function band(builder::Builder, n::Int, low::Int, high::Int)
    offsets = Primitives.iota(builder, n) .- Primitives.reshape(Primitives.iota(builder, n), [n, 1])
    return (low .<= offsets) .& (offsets .<= high)
end

adjoint_of(x::Traced) = Primitives.conjugated(reversed_axes(x))

"The number or array `x` as it is now, as an operand."
function traced(tape::Tape, x)::Traced
    if x isa Scalar
        x.node.value === nothing && !is_on(tape, x.node) && (x.node.value = boxed(x.value))
        return operand_on(tape, x.node)
    end
    x isa Derived && return traced(tape, decided(tape, x))
    x isa Array && is_dtype(element_type(x)) && return window(tape, getfield(x, :ref), shape_vector(x))
    T = type_of(x)
    is_dtype(T) && return operand_on(tape, constant(boxed(x), Int[]))
    is_whole(T) || return one_by_one(tape, x)
    shape, builder = shape_vector(plain(x)), tape.builder
    if x isa BitArray
        storage = storage_of(tape.session, memory_of(x.chunks))
        node = storage === nothing ? nothing : storage.node
        node !== nothing && prod(node.type.shape) == prod(shape) && return reshaped(operand_on(tape, node), shape)
    end
    if T <: AbstractRange && any(holds_floats, nodes_in(tape, Any[x]))
        T <: StepRangeLen || return one_by_one(tape, x)
        anchor, step = (foldl((a, b) -> a .+ b, Traced[traced(tape, part) for part in add_numbers!(Any[], tape, field(tape, x, i))]) for i in 1:2)
        steps = Primitives.iota(builder, decided(tape, field(tape, x, 3))::Int) .- (decided(tape, field(tape, x, 4))::Int - 1)
        return Primitives.cast(anchor .+ Primitives.cast(steps, dtype_of(anchor)) .* Primitives.cast(step, dtype_of(anchor)), eltype(T))
    end
    if T <: Union{BitArray,AbstractRange}
        guard_all!(tape, Any[x])
        return constant_operand(tape, collect(plain(x))::Array)
    end
    parent, n = traced(tape, field(tape, x, 1)), get(shape, 1, 1)
    T <: SubArray && return indexed(tape, parent, all_fields(tape, field(tape, x, 2)))
    x = without_integer_shadows(tape, x)
    T <: Base.ReshapedArray && return reshaped(parent, shape)
    T <: PermutedDimsArray && return Primitives.permute(parent, Int[T.parameters[3]...] .- 1)
    T <: Union{Adjoint,Transpose} && return (T <: Adjoint ? adjoint_of : reversed_axes)(padded(parent, 2))
    T <: Diagonal && return ifelse.(band(builder, n, 0, 0), parent, 0)
    if T <: SelfAdjoint
        mirrored = T <: Hermitian ? adjoint_of(parent) : reversed_axes(parent)
        whole = ifelse.(x.uplo == 'U' ? band(builder, n, 0, n) : band(builder, n, -n, 0), parent, mirrored)
        return T <: Hermitian && IR.is_complex(parent) ? ifelse.(band(builder, n, 0, 0), real.(parent), whole) : whole
    end
    triangle = ifelse.(T <: Union{UpperTriangular,UnitUpperTriangular} ? band(builder, n, 0, n) : band(builder, n, -n, 0), parent, 0)
    return T <: Union{LowerTriangular,UpperTriangular} ? triangle : ifelse.(band(builder, n, 0, 0), 1, triangle)
end

"The plain wrapper `x`, once the traced sizes beside its parent are fixed."
function without_integer_shadows(tape::Tape, x)
    x isa Aggregate && foreach(i -> decided(tape, x.fields[i]), 2:length(x.fields))
    return plain(x)
end

each_element(x::AbstractArray) = [x[i] for i in CartesianIndices(size(x))]

"Any other array of numbers, by its own `getindex`."
function one_by_one(tape::Tape, x)
    dense = x isa Array ? x : interpret(tape, Any[each_element, x])::Array
    is_dtype(element_type(dense)) && return traced(tape, dense)
    cells = elements_in(tape, dense)
    dtype = foldl(promote_type, Any[type_of(cells[i]) for i in eachindex(cells)]; init=Bool)
    is_dtype(dtype) || refuse_type(type_of(x))
    return reshaped(stacked(tape, cells, dtype), shape_vector(dense))
end

function elements_in(tape::MaybeTape, array::Array)
    memory, offset, items = memory_of(array), position_of(getfield(array, :ref)) - 1, Vector{Any}(undef, stored_count(array))
    for i in eachindex(items)
        items[i] = element(tape, memory, offset + i)
    end
    return items
end

"An array with this element type and `shape`, of `items`."
function array_of(tape::MaybeTape, T::Type, shape::Ints, items::Vector{Any})
    array = new_array(T, shape)
    for i in eachindex(items)
        set_element!(tape, memory_of(array), i, items[i])
    end
    return array
end

"The number or array `x` as it is now, with a copy of its value."
function node_of(x)::Node
    tape, value = current_tape(), plain(x)
    if x isa Scalar
        x.node.value === nothing && (x.node.value = boxed(value))
        return x.node
    end
    shape, is_traced = shape_vector(value), tape !== nothing && holds_shadows(tape, Any[x])
    operand = is_traced ? traced(tape, x) : nothing
    if value isa Number
        is_dtype(typeof(value)) || refuse_type(typeof(value))
        elements = boxed(value)
    elseif value isa Array && is_dtype(element_type(value))
        elements = copied(value)
    else
        dtype = is_dtype(eltype(value)) ? eltype(value) : foldl(promote_type, Any[typeof(v) for v in value]; init=Bool)
        is_dtype(dtype) || refuse_type(typeof(value))
        elements = vec(collect(dtype, value))
    end
    return operand === nothing ? constant(elements, shape) : node_on(tape, operand, elements)
end

"The number or the new array that `node` is."
function value_of(node::Node, is_number::Bool)
    value = is_number ? element_at(node.value, 1) : copied(node.value, node.type.shape)
    is_live(node) || return value
    tape = tape_for([node])::Tape
    holds_floats(node) || tape.replayed || (guard!(tape, node); return value)
    is_number && return Scalar(value, node)
    prod(node.type.shape) == 0 || (tape.session.memories[memory_of(value)] = Storage(node))
    return value
end

"`value`, a number or a new array that Julia has computed, with `x` as its statement. Integers are followed only in a replayed program."
function tracked(tape::Tape, value, x::Traced)
    shape, dtype = shape_vector(value), value isa Number ? typeof(value) : eltype(value)::DataType
    x = Primitives.cast(x, dtype)
    prod(shape_of(x)) == prod(shape) || error("pyjdiff recorded $(x.type) for a value of size $shape; please report this")
    x = reshaped(x, shape)
    if !tape.replayed && !(dtype <: Inexact)
        guard!(tape, node_on(tape, x, value isa Number ? boxed(value) : vec(collect(value))))
    elseif value isa Number
        return Scalar(value, node_on(tape, x))
    elseif value isa BitArray
        isempty(value) || (tape.session.memories[memory_of(value.chunks)] = Storage(node_on(tape, x, vec(collect(value)))))
    else
        shade!(tape, value, x)
    end
    return value
end

"Whether `tracked` takes values of type `T`."
is_trackable(T) = is_dtype(T) || T <: BitArray || is_writeable(T)

"Note that `array`, which Julia has written, now holds `x`."
function shade!(tape::Tape, array, x::Traced)
    T, shape = type_of(array), shape_vector(plain(array))
    x = Primitives.broadcast_to(padded(Primitives.cast(x, eltype(T)::DataType), length(shape)), shape)
    prod(shape) == 0 && return
    if array isa Array
        is_followed = tape.replayed || IR.holds_floats(x.type)
        is_followed || guard!(tape, node_on(tape, x, copied(array)))
        return shade_window!(tape, getfield(array, :ref), is_followed ? x : nothing, prod(shape))
    end
    parent = field(tape, array, 1)
    T <: SubArray && return shade!(tape, parent, updated(tape, traced(tape, parent), all_fields(tape, field(tape, array, 2)), x))
    without_integer_shadows(tape, array)
    x = T <: Base.ReshapedArray ? x : T <: PermutedDimsArray ? Primitives.permute(x, Int[T.parameters[4]...] .- 1) :
        T <: Adjoint ? adjoint_of(x) : reversed_axes(x)
    return shade!(tape, parent, reshaped(x, shape_vector(plain(parent))))
end

# Indexing

"The array `x` with as many axes as it has `indices`, and those as integers, ranges, or statements that count from 0."
function plain_indices(tape::Tape, x::Traced, given::Vector{Any})
    indices, shape = Any[], shape_of(x)
    for index in given
        if index isa Array && element_type(index) === Int && has_shadows(tape.session, index)
            push!(indices, traced(tape, index) .- 1)
            continue
        elseif index isa Union{BitArray,Array{Bool}} && (ndims(index) == 1 || length(given) == 1) && holds_shadows(tape, Any[index])
            push!(indices, Primitives.true_positions(flat(traced(tape, index)), count(index)::Int))
            continue
        end
        guard_all!(tape, Any[index])
        index = plain(index)
        index isa AbstractArray{Bool} && (index = findall(index))
        index isa CartesianIndex ? append!(indices, Tuple(index)) : index isa CartesianIndices ? append!(indices, index.indices) :
        push!(indices, index)
    end
    rank = sum(i -> axes_taken(indices[i]), eachindex(indices); init=0)
    return reshaped(x, rank == 1 ? [prod(shape)] : padded(shape, rank)), indices
end

axes_taken(index) = index isa AbstractArray{<:CartesianIndex} ? length(eltype(index))::Int : 1

"The parameters of a `slice` for `indices` into an array of `shape`, or `nothing` if they are not regular."
function slice_of(shape::Ints, indices::Vector{Any})
    start, steps, sizes = Int[], Int[], Int[]
    for (axis, index) in enumerate(indices)
        index isa Union{Integer,Colon,OrdinalRange} || return nothing
        index isa Colon && (index = 1:shape[axis])
        push!(start, isempty(index) ? 0 : Int(first(index))::Int - 1)
        push!(steps, index isa Integer ? 0 : Int(step(index))::Int)
        index isa Integer || push!(sizes, length(index)::Int)
    end
    return start, steps, sizes
end

"The operand of a `gather` for `indices` into an array of `shape`: an array for each axis."
function index_arrays(tape::Tape, shape::Ints, indices::Vector{Any})
    parts, starts, sizes = Traced[], Int[], Int[]
    for index in indices
        index isa Colon && (index = 1:shape[length(parts)+1])
        # A negative index would count from the end.
        own = index isa Traced ? [ifelse.(index .< 0, shape[length(parts)+1], index)] :
              Traced[constant_operand(tape, part) for part in from_zero(collect(index))::Vector]
        append!(parts, own)
        append!(starts, fill(length(sizes), length(own)))
        append!(sizes, shape_of(own[1]))
    end
    spread(part::Traced, start::Int) = Primitives.broadcast_to(Primitives.reshape(part, padded([ones(Int, start); shape_of(part)], length(sizes))), sizes)
    return IR.make_tuple(tape.builder, map(spread, parts, starts))
end

@specialize
from_zero(index::Array{<:Integer}) = [Int[i - 1 for i in index]]
from_zero(index::Array{CartesianIndex{N}}) where {N} = [Int[i[axis] - 1 for i in index] for axis in 1:N]
@nospecialize

"`x[indices...]`"
function indexed(tape::Tape, x::Traced, given::Vector{Any})
    x, indices = plain_indices(tape, x, given)
    regular = slice_of(shape_of(x), indices)
    return regular === nothing ? Primitives.gather(x, index_arrays(tape, shape_of(x), indices)) : Primitives.slice(x, regular...)
end

"`x` after `x[indices...] = v`"
function updated(tape::Tape, old::Traced, given::Vector{Any}, v::Traced)
    x, indices = plain_indices(tape, old, given)
    regular, v = slice_of(shape_of(x), indices), Primitives.cast(v, dtype_of(x))
    regular === nothing || return reshaped(Primitives.set_slice(x, reshaped(v, regular[3]), regular[1], regular[2]), shape_of(old))
    # Of two writes to one place the later wins, in Julia's order.
    places = IR.make_tuple(tape.builder, map(flat, IR.elements_of(index_arrays(tape, shape_of(x), indices))))
    return reshaped(Primitives.scatter(x, places, flat(v)), shape_of(old))
end
