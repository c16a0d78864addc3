# The shadows of fields and of global variables. Julia's own memory always holds the plain values.

"Outside any trace there is no tape."
const MaybeTape = Union{Nothing,Tape}

"`x`, or its plain value if nothing can change that any more."
settled(x) = x isa Scalar && (x.is_decided || (x.node.tape === nothing)) ? x.value : x

"The `shadow` that was left beside a `value`, unless code that is not interpreted has replaced that value since."
beside(shadow, value) = shadow !== nothing && plain(shadow) === value ? settled(shadow) : value

"Field `i` of `x`, or `UNSET`."
function field(tape::MaybeTape, x, i::Int)
    x isa Aggregate && return settled(x.fields[i])
    x isa Scalar && return compute(tape::Tape, i == 1 ? REAL_PART : IMAGINARY_PART, Any[x], getfield(x.value, i))
    x isa Derived && return derived(tape::Tape, getfield(x.value, i), x.sources)
    value = field_at(x, i)
    tape !== nothing && ismutable(x) || return value
    shadows = get(tape.session.fields, x, nothing)
    return shadows === nothing ? value : beside(shadows[i], value)
end

"Note that field `i` of the mutable `x` now holds `value`."
function shade_field!(tape::MaybeTape, x, i::Int, value)
    tape === nothing && return
    shadows = get(tape.session.fields, x, nothing)
    if shadows === nothing
        value isa Shadow || return
        shadows = tape.session.fields[x] = Vector{Any}(nothing, nfields(x))
    end
    shadows[i] = value isa Shadow ? value : nothing
    has_shadow(shadows) || delete!(tape.session.fields, x)
    return
end

function set_field!(tape::MaybeTape, x, i::Int, value)
    x isa Array && (value = decided(tape, value))
    overwrite_field!(x, i, plain(value))
    shade_field!(tape, x, i, value)
end

"`fields`, without those at the end that have no value."
defined_fields(fields::Vector{Any}) = fields[1:something(findlast(field -> field !== UNSET, fields), 0)]

"The struct of type `T` that has these `fields`, or the first of them."
function build(tape::MaybeTape, T::DataType, fields::Vector{Any})
    has_shadow(fields) || return new_struct(T, fields)
    value = new_struct(T, plain_values(fields))
    T <: ComplexFloat && return compute(tape::Tape, FROM_PARTS, fields, value)
    ismutable(value) || return Aggregate(T, append!(copy(fields), fields_of(value)[length(fields)+1:end]), value)
    for i in eachindex(fields)
        set_field!(tape, value, i, fields[i])
    end
    return value
end

tuple_of(context, items::Vector{Any}) =
    has_shadow(items) ? build(context, Tuple{Any[type_of(items[i]) for i in eachindex(items)]...}, items) : (items...,)

named_tuple_of(context, names::Tuple, items::Vector{Any}) =
    build(context, NamedTuple{names,Tuple{Any[type_of(items[i]) for i in eachindex(items)]...}}, items)

function all_fields(context, x)
    fields = Vector{Any}(undef, x isa Shadow ? fieldcount(type_of(x)) : nfields(x))
    for i in eachindex(fields)
        fields[i] = field(context, x, i)
    end
    return fields
end

function read_global(tape::Tape, name::GlobalRef)
    value, shadows = getglobal(name.mod, name.name), tape.session.globals
    return isempty(shadows) ? value : beside(get(shadows, owned(name), nothing), value)
end

function write_global!(tape::Tape, name::GlobalRef, value)
    setglobal!(name.mod, name.name, plain(value))
    value isa Shadow ? (tape.session.globals[owned(name)] = value) : delete!(tape.session.globals, owned(name))
    return value
end

"Whether the global variable or mutable object `x` itself holds a shadow."
function has_shadows(session::Session, x)
    x isa GlobalRef && return haskey(session.globals, owned(x))
    x isa Array && (x = memory_of(x))
    return x isa Memory ? storage_of(session, x) !== nothing : haskey(session.fields, x)
end
