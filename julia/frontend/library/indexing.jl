# Moving elements, as statements on whole arrays. Julia does each move itself, so values and errors are its own.

const Element = Union{Bool,Base.BitInteger,Inexact}
const Numbers = AbstractArray{<:Element}

are_whole(items::Vector{Any}) = all(i -> is_whole(type_of(items[i])), eachindex(items))

"The value of `call`, which changes nothing, with `build(xs...)` of its `operands` as its statements."
function on_whole_arrays(build, tape::Tape, call::Vector{Any}, operands::Vector{Any})
    are_whole(operands) || return DECLINED
    value = on_values(tape, call)
    is_trackable(typeof(value)) || return DECLINED
    return tracked(tape, value, build(Traced[traced(tape, operands[i]) for i in eachindex(operands)]...)::Traced)
end

are_indices(items::Vector{Any}) = all(i -> is_index_type(type_of(items[i])), eachindex(items))
are_single(items::Vector{Any}) = all(i -> type_of(items[i]) <: Union{Integer,CartesianIndex}, eachindex(items))

"The memory of `array` and the position in it of the element at `indices`, if they are plain and within bounds."
function element_position(array, call::Vector{Any}, from::Int)
    array isa Array || return 0
    sizes, position, stride = getfield(array, :size), 0, 1
    length(call) - from + 1 == nfields(sizes) || return 0
    for axis in 1:nfields(sizes)
        index, size = call[from+axis-1], getfield(sizes, axis)::Int
        index isa Int && 1 <= index <= size || return 0
        position, stride = position + (index - 1) * stride, stride * size
    end
    return position + position_of(getfield(array, :ref))
end

add_rule((getindex,), Tuple{Numbers,Vararg{Any}}) do tape, call
    array, indices = call[2], call[3:end]
    (position = element_position(array, call, 3)) > 0 && return element(tape, memory_of(array), position)
    are_indices(indices) && !are_single(indices) && !(type_of(array) <: AbstractRange) || return DECLINED
    return on_whole_arrays(x -> indexed(tape, x, indices), tape, call, Any[array])
end

"Make `call`, which writes into `target`, and note that this then holds `build()`. That is found first, from the old contents."
function writing(build, tape::Tape, call::Vector{Any}, target)
    x = try
        build()::Traced
    catch error
        # Sizes that do not fit are for Julia to report.
        error isa ProgramError && error.kind === :malformed || rethrow()
        return DECLINED
    end
    value = on_values(tape, call)
    shade!(tape, target, x)
    return value === plain(target) ? target : value
end

"Whether values of `source` can be stored in `target` without an error that depends on them."
fits(target, source) = eltype(type_of(target)) <: Inexact && (eltype(type_of(target)) <: Complex || eltype(type_of(source)) <: Real) ||
                       eltype(type_of(target)) === eltype(type_of(source))

add_rule((setindex!,), Tuple{Numbers,Any,Vararg{Any}}) do tape, call
    array, source, indices = call[2], call[3], call[4:end]
    if (position = element_position(array, call, 4)) > 0 && type_of(source) === element_type(array)
        set_element!(tape, memory_of(array), position, source)
        return array
    end
    is_writeable(type_of(array)) && is_whole(type_of(source)) && fits(array, source) && are_indices(indices) && !are_single(indices) || return DECLINED
    checkbounds(Bool, plain(array), plain_values(indices)...) || return DECLINED
    return writing(() -> updated(tape, traced(tape, array), indices, traced(tape, source)), tape, call, array)
end

add_rule((copyto!,), Tuple{Numbers,Numbers}) do tape, call
    target, source = call[2], call[3]
    is_writeable(type_of(target)) && is_whole(type_of(source)) && fits(target, source) && length(plain(target)) == length(plain(source)) || return DECLINED
    x, shape = traced(tape, source), shape_vector(plain(target))
    return writing(() -> reshaped(x, shape), tape, call, target)
end

add_rule((fill!,), Tuple{Numbers,Element}) do tape, call
    target, source = call[2], call[3]
    is_writeable(type_of(target)) && fits(target, source) || return DECLINED
    if target isa Array && !(source isa Shadow)
        natively(tape, call)
        shade_window!(tape, first_place(target), nothing, stored_count(target))
        return target
    end
    x = traced(tape, source)
    return writing(() -> x, tape, call, target)
end

add_rule((unsafe_copyto!,), Tuple{MemoryRef,MemoryRef,Any}) do tape, call
    type_of(call[2]) === type_of(call[3]) || return DECLINED
    copy_elements!(tape, call[2], call[3], Int(decided(tape, call[4]))::Int)
    return call[2]
end

# Base lets go of an element by writing through a pointer.
add_rule((Base._unsetindex!,), Tuple{MemoryRef}) do tape, call
    memory = getfield(call[2], :mem)
    storage = isbitstype(element_type(memory)) ? nothing : storage_of(tape.session, memory)
    storage === nothing || (delete!(storage.cells, position_of(call[2])); after_write!(tape, memory, storage))
    return natively(tape, call)
end

substitute(::typeof(copy), memory::Memory) = copyto!(typeof(memory)(undef, length(memory)), memory)

add_rule((collect, copy, Type{<:Array}), Tuple{Numbers}) do tape, call
    may_drop_gradients = call[1] isa Type && call[1] <: Array{<:Integer} && eltype(type_of(call[2])) <: Inexact
    return may_drop_gradients ? DECLINED : on_whole_arrays(identity, tape, call, call[2:2])
end

add_rule((permutedims,), Tuple{Numbers,Union{Tuple,Vector{Int}}}) do tape, call
    order = Int[decided(tape, call[3])...] .- 1
    return on_whole_arrays(x -> Primitives.permute(x, order), tape, call, call[2:2])
end

add_rule((reverse,), Tuple{Numbers}) do tape, call
    dims, array = decided(tape, keyword(tape, call, :dims, :)), positional(call)[2]
    axes = dims isa Colon ? collect(1:ndims(type_of(array))) : Int[dims...]
    return on_whole_arrays(x -> foldl(Primitives.flip, axes .- 1; init=x), tape, call, Any[array])
end

add_rule((vcat, hcat), Tuple{Union{Element,Numbers},Vararg{Union{Element,Numbers}}}) do tape, call
    axis = Int(call[1] === hcat)
    return on_whole_arrays(tape, call, call[2:end]) do xs...
        rank, dtype = max(maximum(rank_of, xs), axis + 1), promote_type(map(dtype_of, xs)...)
        joined(Traced[Primitives.reshape(Primitives.cast(x, dtype), padded(shape_of(x), rank)) for x in xs], axis)
    end
end

# `reinterpret` between structs of one kind of float regroups the numbers. Base would go through their bytes.

"The types of the real numbers in a value of type `T`, in the order in which they lie."
Base.@assume_effects :foldable real_types(T::Type) = fieldcount(T) == 0 ? (T,) : foldl((found, part) -> (found..., real_types(part)...), fieldtypes(T); init=())

real_numbers(x) = nfields(x) == 0 ? (x,) : foldl((found, part) -> (found..., real_numbers(part)...), ntuple(i -> getfield(x, i), Val(nfields(x))); init=())

"The value of type `T` that consists of these real `numbers`."
regrouped(T::Type, numbers::Tuple) = reinterpret(T, numbers)

function regrouped!(context::Context, T::DataType, numbers::Vector{Any})
    return T <: Float ? popfirst!(numbers) : build(context, T, Any[regrouped!(context, part, numbers) for part in fieldtypes(T)])
end

add_rule((context, call) -> regrouped!(context, call[2], all_fields(context, call[3])), (regrouped,); serves=:both)

"For each real number of an element of `array`, which element of its parent holds it, and where, counting from 0."
function parent_places(array::Base.ReinterpretArray{T,N,S}, indices::Tuple{Vararg{Int}}) where {T,N,S}
    before = (LinearIndices(array)[indices...] - 1) * length(real_types(T))
    return ntuple(k -> fldmod(before + k - 1, length(real_types(S))), Val(length(real_types(T))))
end

parent_places(array::Base.ReinterpretArray, (index,)::Tuple{Base.SCartesianIndex2}) = ((index.j - 1, index.i - 1),)

function reinterpreted(::typeof(getindex), array::AbstractArray{T}, indices...) where {T}
    return regrouped(T, map(((i, k),) -> real_numbers(parent(array)[begin+i])[k+1], parent_places(array, indices)))
end

function reinterpreted(::typeof(setindex!), array::AbstractArray{T}, value, indices...) where {T}
    map(parent_places(array, indices), real_numbers(convert(T, value))) do (i, k), number
        old = real_numbers(parent(array)[begin+i])
        parent(array)[begin+i] = regrouped(eltype(parent(array)), ntuple(j -> j == k + 1 ? number : old[j], Val(length(old))))
    end
    return array
end

add_rule((getindex, setindex!), Tuple{Base.ReinterpretArray,Vararg{Any}}; serves=:both) do context, call
    T, _, S = type_of(call[2]).parameters
    kinds = unique([real_types(T)..., real_types(S)...])
    is_regrouping = length(kinds) == 1 && kinds[1] <: Float && all(i -> type_of(call[i]) <: Union{Int,Base.SCartesianIndex2}, 3+(call[1] === setindex!):length(call))
    return is_regrouping ? dispatch(context, Any[reinterpreted, call...]) : DECLINED
end

# Sorting. Base would sort floats by their bits.

"The order that sorts `v`."
ascending(v) = sortperm(v)

add_rule((tape, call) -> on_whole_arrays(x -> Primitives.argsort(x) .+ 1, tape, call, call[2:2]), (ascending,), Tuple{Numbers})

"What sorts `v` by `order` when it is itself sorted, stably and upwards; or `nothing`."
sort_keys(order::Base.Ordering, v) = nothing
sort_keys(order::Base.Order.ForwardOrdering, v) = v
sort_keys(order::Base.Order.By, v) = sort_keys(order.order, map(order.by, v))
sort_keys(order::Base.Order.Perm, v) = issorted(v) ? sort_keys(order.order, order.data[v]) : nothing

function sort_keys(order::Base.Order.ReverseOrdering, v)
    keys = order.fwd isa Base.Order.Perm ? nothing : sort_keys(order.fwd, v)
    return keys isa AbstractVector{<:Float} && !any(isnan.(keys)) ? -keys : nothing
end

function substitute(::typeof(Base.Sort._sort!), v::AbstractVector, algorithm::Base.Sort.Algorithm, order::Base.Ordering, options)
    part = view(v, get(options, :lo, firstindex(v)):get(options, :hi, lastindex(v)))
    keys = length(part) > 1 ? sort_keys(order, part) : nothing
    keys isa AbstractVector{<:Float} ? (part .= part[ascending(keys)]) : merge_sort!(part, similar(part), order, 1, length(part))
    return nothing
end

"A stable sort of `v[low:high]` by comparisons alone."
function merge_sort!(v, spare, order, low::Int, high::Int)
    low < high || return
    middle = (low + high) ÷ 2
    merge_sort!(v, spare, order, low, middle)
    merge_sort!(v, spare, order, middle + 1, high)
    left, right = low, middle + 1
    for at in low:high
        takes_right = left > middle || (right <= high && Base.Order.lt(order, v[right], v[left]))
        spare[at] = v[takes_right ? right : left]
        takes_right ? (right += 1) : (left += 1)
    end
    for at in low:high
        v[at] = spare[at]
    end
end

# Inside captured loops

function staged_substitute(::typeof(unsafe_copyto!), to::MemoryRef{T}, from::MemoryRef{T}, count) where {T}
    if to.mem === from.mem && Core.memoryrefoffset(to) > Core.memoryrefoffset(from)
        for i in count:-1:1
            memoryref(to, i)[] = memoryref(from, i)[]
        end
    else
        for i in 1:count
            memoryref(to, i)[] = memoryref(from, i)[]
        end
    end
    return to
end

# Base's own takes hundreds of steps for each element of the small arrays whose loops are written out.
add_rule((getindex, setindex!), Tuple{Array{<:Element},Vararg{Element}}; serves=:staged) do path, call
    array, is_write = call[2], call[1] === setindex!
    sizes, indices, at = field(path, array, 2), call[3+is_write:end], memory_and_position(field(path, array, 1))
    !(sizes isa Shadow) && !isempty(indices) && all(i -> indices[i] isa Int, eachindex(indices)) || return DECLINED
    is_dtype(eltype(type_of(array))) && (!is_write || type_of(call[3]) === eltype(type_of(array))) || return DECLINED
    position = integer!(path, :add, at.second, LinearIndices(sizes)[indices...] - 1)
    is_write || return element(path, at.first, position)
    set_element!(path, at.first, position, call[3])
    return array
end

left_to_interpreter() = nothing
add_rule((_, _) -> cannot_stage(), (left_to_interpreter,); serves=:staged)

# By insertion, whose code is short. A long vector is better sorted by a statement of its own.
function staged_substitute(::typeof(Base.Sort._sort!), v::AbstractVector, algorithm::Base.Sort.Algorithm, order::Base.Ordering, options)
    low, high = get(options, :lo, firstindex(v)), get(options, :hi, lastindex(v))
    high - low < WIDE_ARRAY || left_to_interpreter()
    for last in low+1:high
        item, at = v[last], last
        while at > low && Base.Order.lt(order, item, v[at-1])
            v[at], at = v[at-1], at - 1
        end
        v[at] = item
    end
end

"Whether two arrays may share memory. If that is not known, the run stops where they do."
function may_share(path::Path, a, b)
    memories = Any[a, b]
    for i in 1:2
        while !(type_of(memories[i]) <: Memory)
            T = type_of(memories[i])
            isbitstype(T) && return false
            T <: Union{Array,MemoryRef,BitArray,Rearranged,Triangular,SelfAdjoint,Diagonal} || cannot_stage()
            memories[i] = field(path, memories[i], T <: MemoryRef ? 2 : 1)
        end
    end
    is_same = identical(path, memories[1], memories[2])
    is_same isa Bool && return is_same
    path.stage.omissions += 1
    check!(path, operation!(path, :invert, Bool, Any[is_same]))
    return false
end

add_rule((Base.unalias,), Tuple{AbstractArray,AbstractArray}; serves=:staged) do path, call
    return may_share(path, call[2], call[3]) ? dispatch(path, Any[Base.unaliascopy, call[3]]) : call[3]
end

add_rule((path, call) -> may_share(path, call[2], call[3]) ? cannot_stage() : false, (Base.mightalias,), Tuple{AbstractArray,AbstractArray}; serves=:staged)

add_rule((Base._growend!,), Tuple{Vector,Int}; serves=:staged) do path, call
    (; stage), vector = path, call[2]
    haskey(stage.births, vector) && return DECLINED
    vector isa Vector && is_flat(element_type(vector)) || cannot_stage()
    # `capture!` sets room aside, and stages the loop again.
    any(v -> v === vector, stage.growing) || (push!(stage.growing, vector); throw(GiveUp()))
    count = integer!(path, :add, field(path, field(path, vector, 2), 1), call[3])
    check!(path, test!(path, :less_equal, count, stored_count(memory_of(vector))), IS_FULL)
    set_field!(path, vector, 2, tuple_of(path, Any[count]))
    return nothing
end
