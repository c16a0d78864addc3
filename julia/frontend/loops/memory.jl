# Julia's memory while code is staged. Nothing that was there before is changed.
#
# A `Memory` of numbers is a `Segment` of an array in the code. The fields of mutable objects, and the elements
# of other memories, are values of each path. Where paths hold different memories, what stands for them is an
# `Aggregate` of the length, the start and a segment of their pool; a `MemoryRef` is one of the position and
# the memory; and an `Array` is one of its own two fields.

"The dtypes of the numbers in a value of type `T`, or `nothing` if it holds anything else."
function columns_of(T)::Union{Nothing,Vector{DataType}}
    is_dtype(T) && return DataType[T]
    isbitstype(T) && !isprimitivetype(T) || return nothing
    found = DataType[]
    for part in fieldtypes(T)
        columns = columns_of(part)
        columns === nothing ? (return nothing) : append!(found, columns)
    end
    return found
end

is_flat(T) = (columns = columns_of(T); columns !== nothing && !isempty(columns))

"Add the numbers in `x`, as `columns_of` lists them."
function add_numbers!(found::Vector{Any}, context, x)::Vector{Any}
    is_dtype(type_of(x)) && return push!(found, x)
    for part in all_fields(context, x)
        add_numbers!(found, context, part)
    end
    return found
end

"The value of type `T` whose numbers are taken from the front of `numbers`."
from_numbers!(context, T::DataType, numbers::Vector{Any}) =
    is_dtype(T) ? popfirst!(numbers) : build(context, T, Any[from_numbers!(context, fieldtype(T, i), numbers) for i in 1:fieldcount(T)])

pool_of(segment::Segment)::Segment = segment.pool === nothing ? segment : pool_of(segment.pool)

function join_pools!(a::Segment, b::Segment)
    first, second = pool_of(a), pool_of(b)
    first === second || ((second.pool, first.is_pool_written) = (first, first.is_pool_written || second.is_pool_written))
    return nothing
end

is_written(segment::Segment) = segment.is_written || pool_of(segment).is_pool_written

function segment_for(stage::Stage, memory::Memory, is_fresh::Bool=false)
    known = get(stage.segment_of, memory, nothing)
    known === nothing || return known
    storage = storage_of(stage.tape.session, memory)
    storage === nothing || isempty(storage.twins) || cannot_stage()
    return stage.segment_of[memory] = last(push!(stage.segments, Segment(memory, is_fresh, nothing, false, false, false)))
end

note_birth!(path::Path, x) = push!(path.made, get!(path.stage.births, x, length(path.stage.births) + 1))

"The most elements that are set aside for an array whose size is not known."
const MAX_RESERVED = 1 << 20

function allocate!(path::Path, T::DataType, count)
    most = bounds_of(count)[2]
    T <: Memory && (!(count isa Shadow) || (is_flat(T.parameters[2]) && most <= MAX_RESERVED)) || cannot_stage(; wants_constant=true)
    memory = Core.memorynew(T, Int(most))
    most == 0 && return memory
    note_birth!(path, memory)
    is_flat(T.parameters[2]) || return memory
    segment = segment_for(path.stage, memory, true)
    add_item!(path, :allocate, Int[], segment)
    count isa Shadow || return memory
    check!(path, test!(path, :less_equal, 0, count))
    return Aggregate(T, Any[count, Start(segment), segment], UNSET)
end

memory_length(memory) = memory isa Aggregate ? memory.fields[1] : stored_count(memory)

"`memoryrefnew`. The position is checked when it is used."
function place_in(path::Path, from, offset)
    T = type_of(from)
    T <: Memory && return Aggregate(MemoryRef{T.parameters[2]}, Any[1, from], UNSET)
    at = memory_and_position(from)
    return Aggregate(T, Any[integer!(path, :add, offset, integer!(path, :subtract, at.second, 1)), at.first], UNSET)
end

"The segment of a flat `memory`, and the operands that say where its element at `position` is."
function locate!(path::Path, memory, position)
    check!(path, test!(path, :less_equal, 1, position))
    check!(path, test!(path, :less_equal, position, memory_length(memory)))
    index = staged(path, integer!(path, :subtract, position, 1)).id
    return memory isa Aggregate ? (memory.fields[3]::Segment, [staged(path, memory.fields[2]).id, index]) : (segment_for(path.stage, memory), [index])
end

function element(path::Path, memory, position)
    T, stage = type_of(memory).parameters[2], path.stage
    if !is_flat(T)
        position isa Shadow || return read_place(path, Place(memory, position))
        stored_count(memory) <= MAX_OPTIONS || cannot_stage(; wants_constant=true)
        return selected(path, Any[read_place(path, Place(memory, i)) for i in 1:stored_count(memory)], position)
    end
    segment, operands = locate!(path, memory, position)
    is_constant = memory isa Memory && !segment.is_fresh && !is_written(segment) && !(memory in stage.written)
    if is_constant && !(position isa Shadow)
        segment.is_read_early = true
        return element(stage.tape, memory, position)
    end
    is_varied = !is_constant || has_shadows(stage.tape.session, memory)
    numbers = Any[
        add_value!(path, :load, dtype, operands, Access(segment, column, memory isa Aggregate), full_range(dtype), is_varied)
        for (column, dtype) in enumerate(columns_of(T))
    ]
    return from_numbers!(path, T, numbers)
end

function set_element!(path::Path, memory, position, value)
    is_flat(type_of(memory).parameters[2]) || return write_place!(path, Place(memory, decided(path, position)), value)
    segment, operands = locate!(path, memory, position)
    memory isa Aggregate ? (pool_of(segment).is_pool_written = true) : (segment.is_written = true)
    for (column, id) in enumerate(ids_of(path, add_numbers!(Any[], path, value)))
        add_item!(path, :store, [id; operands], Access(segment, column, memory isa Aggregate))
    end
end

"Whether two memories are one. They are not if they lie in different arrays, which is known only when all is staged."
function same_memory(path::Path, a, b)
    (a isa Memory && b isa Memory) && return a === b
    first, second = parts_of(path, a), parts_of(path, b)
    return add_value!(path, :same, Bool, ids_of(path, Any[first[2], second[2]]), (first[3], second[3]))
end

# Places

function place_number(stage::Stage, place::Place)
    known = get(stage.place_numbers, place, 0)
    return known != 0 ? known : (stage.place_numbers[place] = length(push!(stage.places, place)))
end

function read_place(path::Path, place::Place)
    number, (; owner, position), tape = get(path.stage.place_numbers, place, 0), place, path.stage.tape
    haskey(path.written, number) && return path.written[number]
    return owner isa GlobalRef ? (global_value(owner) === UNSET ? UNSET : read_global(tape, owner)) :
           owner isa Memory ? element(tape, owner, position) : field(tape, owner, position)
end

write_place!(path::Path, place::Place, value) = (path.written[place_number(path.stage, place)] = value; nothing)

read_global(path::Path, name::GlobalRef) = (value = read_place(path, Place(owned(name), 0))) === UNSET ? throw(Throws()) : value

function write_global!(path::Path, name::GlobalRef, value)
    is_constant(name) && throw(Throws())
    write_place!(path, Place(owned(name), 0), value)
    return value
end

function field(path::Path, x, i::Int)
    T = type_of(x)
    (x isa Derived || (T <: Memory && i != 1) || (T <: MemoryRef && i == 1)) && cannot_stage()
    x isa Aggregate && return settled(x.fields[i])
    x isa Shadow && return compute(path, i == 1 ? REAL_PART : IMAGINARY_PART, Any[x], UNSET)
    return ismutable(x) && !(x isa Memory) ? read_place(path, Place(x, i)) : field_at(x, i)
end

is_frozen(stage::Stage, x) = any(i -> stage.frozen[i] === x, eachindex(stage.frozen))

function set_field!(path::Path, x, i::Int, value)
    (x isa Shadow || is_frozen(path.stage, x)) && cannot_stage()
    # Another size would show in the outside arrays' other variables, unless `push!` has prepared for it.
    x isa Array && !haskey(path.stage.births, x) && !any(v -> v === x, path.stage.growing) && cannot_stage()
    write_place!(path, Place(x, i), value)
end

function build(path::Path, T::DataType, fields::Vector{Any})
    if ismutabletype(T) && !(T <: Array && has_shadow(fields))
        x = has_shadow(fields) ? blank_struct(T) : new_struct(T, fields)
        note_birth!(path, x)
        for i in (has_shadow(fields) ? eachindex(fields) : 1:0)
            write_place!(path, Place(x, i), fields[i])
        end
        return x
    end
    has_shadow(fields) || return new_struct(T, fields)
    T <: ComplexFloat && return compute(path, FROM_PARTS, fields, UNSET)
    return Aggregate(T, append!(copy(fields), fill(UNSET, fieldcount(T) - length(fields))), UNSET)
end

"The most values among which a staged index may choose, unless they are numbers in memory."
const MAX_OPTIONS = 64

"`options[position]`"
function selected(path::Path, options::Vector{Any}, position)
    0 < length(options) <= MAX_OPTIONS || cannot_stage(; wants_constant=true)
    check!(path, test!(path, :less_equal, 1, position))
    check!(path, test!(path, :less_equal, position, length(options)))
    template = options[1]
    for option in options
        (template = widened(path, template, path, option, path.block)) === INCOMPATIBLE && cannot_stage(; wants_constant=true)
    end
    rows = Vector{Any}[hole_values!(Any[], path, template, options[i]) for i in eachindex(options)]
    chosen = copy(rows[1])
    for i in 2:length(rows), k in eachindex(chosen)
        chosen[k] = operation!(path, :where, type_of(chosen[k]), Any[test!(path, :equal, position, i), rows[i][k], chosen[k]])
    end
    return filled!(template, chosen)
end
