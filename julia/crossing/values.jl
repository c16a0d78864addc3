# Values as they cross: JSON in which a list starts with a tag. Data is copied. Functions, and Julia's
# other objects, stay where they are and cross as handles. `pyjdiff/_ext/julia/values.py` is the other side.

"The objects that Python holds, by handle. Those of programs count up from 0, and these down."
const HELD = Dict{Int,Any}()
const HANDLES = Threads.Atomic{Int}(-1)

"Guards the tables that both languages' threads use."
const TABLES_LOCK = ReentrantLock()

"The handle, a description and the property names of `x`, which is kept until Python releases it."
@nospecializeinfer function hold_for_python(@nospecialize(x))
    handle = Threads.atomic_sub!(HANDLES, 1)
    @lock TABLES_LOCK HELD[handle] = x
    x = plain(x)
    name = x isa Function ? "function $(nameof(x))" : x isa Union{Type,Module} ? string(x) : String(nameof(typeof(x)))
    properties = x isa Union{Function,Type,Module} ? "" : join(String[string(p) for p in invokelatest(propertynames, x)], ' ')
    return handle, name, properties
end

"A Python function. Call it like any other, inside `grad` too."
mutable struct PyFunction <: Function
    "How Python finds it: by a handle, or by its module and name."
    const address::Vector{Any}
    const name::String
end

Base.nameof(f::PyFunction) = Symbol(f.name)
Base.show(io::IO, f::PyFunction) = print(io, "Python function ", f.name)
Base.show(io::IO, ::MIME"text/plain", f::PyFunction) = show(io, f)
Base.print(io::IO, f::PyFunction) = show(io, f)
Base.deepcopy_internal(f::PyFunction, ::IdDict) = f

"The handles of Python's functions that Julia has let go of, and not yet told Python about."
const RELEASED = Any[]

function release_to_python(f::PyFunction)
    trylock(TABLES_LOCK) || return finalizer(release_to_python, f)
    push!(RELEASED, f.address[2])
    unlock(TABLES_LOCK)
end

is_crossing_dtype(@nospecialize(T)) = haskey(IR.DTYPE_NAMES, T)

"`x` for Python. `traced` encodes a live `Node`, given whether it is an array; `check` sees each other object."
@nospecializeinfer function encode_value(@nospecialize(x), @nospecialize(traced), @nospecialize(check = identity), depth::Int=0)
    tape, T = current_tape(), type_of(x)
    # Python gets an integer, and not a NumPy scalar.
    x isa Shadow && (T <: Union{Integer,AbstractString} || x isa Frontend.Derived) && (x = Frontend.decided(tape, x))
    x isa Union{Nothing,Bool,Int} && return x
    x isa ZeroTangent && return nothing
    x isa Union{AbstractString,Symbol,AbstractChar} && return String(string(x))::String
    is_numeric = is_crossing_dtype(T) || (T <: AbstractArray && (is_crossing_dtype(eltype(T)) || Frontend.is_numeric_result(x)))
    if is_numeric && tape !== nothing && holds_shadows(tape, Any[x])
        node = node_of(x)
        Frontend.tape_for([node]) === nothing || return traced(node, T <: AbstractArray)
    end
    is_numeric && (x = plain(x))
    is_crossing_dtype(typeof(x)) && return Any["number", Elements(fill(x))]
    x isa Integer && return Any["integer", string(x; base=16)]
    x isa Union{Rational,AbstractIrrational} && return encode_value(float(x), traced)
    x isa AbstractArray && is_crossing_dtype(eltype(x)) && !Base.has_offset_axes(x) && return Any["array", Elements(x isa Array ? x : Array(x))]
    T <: Tuple && return Any["tuple", encode_each(all_fields(tape, x), traced, check, depth)]
    T <: AbstractVector && return Any["list", encode_each(items_of(x), traced, check, depth)]
    T <: NamedTuple && return Any["record", Any[String(name) for name in fieldnames(T)], encode_each(all_fields(tape, x), traced, check, depth)]
    if T <: AbstractDict
        names, items = items_of(Frontend.call_value(Any[keys, x])), items_of(Frontend.call_value(Any[values, x]))
        return Any["dict", encode_each(names, traced, check, depth), encode_each(items, traced, check, depth)]
    end
    x isa PyFunction && return x.address
    check(x)
    handle, name, properties = hold_for_python(x)
    return Any["julia", handle, name, properties]
end

# Loops, since a closure would be compiled again for each type that it captures.
@nospecializeinfer function encode_each(parts::Vector{Any}, @nospecialize(traced), @nospecialize(check), depth::Int)
    depth < IR.MAX_TREE_DEPTH || IR.refuse_depth(IR.MAX_TREE_DEPTH)
    for i in eachindex(parts)
        parts[i] = encode_value(parts[i], traced, check, depth + 1)
    end
    return parts
end

@nospecializeinfer items_of(@nospecialize(x)) = Frontend.elements_in(current_tape(), x isa Array ? x : Frontend.call_value(Any[collect, Any, x]))

"Reads a value from Python. `traced` takes the fields of a traced one."
struct Decoder
    traced::Any
    "Each mutable part of the value, and its marks at first."
    mutables::Vector{Pair{Any,Any}}
end
Decoder(@nospecialize(traced)) = Decoder(traced, Pair{Any,Any}[])

function decode_value(decoder::Decoder, @nospecialize(encoded))
    encoded isa Vector{Any} || return encoded
    tag, field, tape = encoded[1]::String, encoded[2], current_tape()
    each(items) = Any[decode_value(decoder, item) for item in items::Vector{Any}]
    remembered(@nospecialize(x)) = (x isa Union{Array,Dict} && push!(decoder.mutables, Pair{Any,Any}(x, Frontend.marks_of(x))); x)
    tag == "traced" && return remembered(decoder.traced(field::Int, (encoded[3]::Elements).array, encoded[4]::Bool))
    tag == "number" && return (field::Elements).array[]
    tag == "array" && return remembered(copy((field::Elements).array))
    tag == "integer" && return parse(BigInt, field::String)
    tag == "tuple" && return Frontend.tuple_of(tape, each(field))
    tag == "record" && return Frontend.named_tuple_of(tape, (Symbol[Symbol(name::String) for name in field::Vector{Any}]...,), each(encoded[3]))
    tag == "julia" && return held_value(field::Int)
    tag == "python" && return finalizer(release_to_python, PyFunction(Any[tag, field], encoded[3]::String))
    tag == "own" && return getglobal(@__MODULE__, Symbol(field::String))
    items = promoted!(each(field))
    T = isempty(items) ? Any : Frontend.common_type(items)
    return remembered(tag == "list" ? Frontend.array_of(tape, T, [length(items)], items) : Frontend.dictionary_of(tape, T, items, promoted!(each(encoded[3]))))
end

"The object that Python holds by `handle`. Outside any trace, one that held traced values is plain."
held_value(handle::Int) = (x = @lock TABLES_LOCK HELD[handle]; current_tape() === nothing ? plain(x) : x)

"`items`, of the one type that they would have in a literal if they are numbers."
function promoted!(items::Vector{Any})
    !isempty(items) && all(i -> type_of(items[i]) <: Number, eachindex(items)) || return items
    T = foldl(promote_type, Any[type_of(items[i]) for i in eachindex(items)])
    for i in eachindex(items)
        type_of(items[i]) === T || (items[i] = Frontend.call_value(Any[convert, T, items[i]]))
    end
    return items
end

"Whether any part of what `decoder` has read has been written into."
has_changed(decoder::Decoder) = any(pair -> !Frontend.same_marks(pair.second, Frontend.marks_of(pair.first)), decoder.mutables)
