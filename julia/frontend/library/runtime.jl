# Functions about the running program and not about numbers: exceptions, types, text, threads and copies.

add_rule((rethrow,); serves=:all) do context, call
    context isa Path && throw(Throws())
    session = context.session
    isempty(session.exceptions) && return DECLINED
    session.thrown = length(call) > 1 ? call[2] : last(session.exceptions)
    throw(plain(session.thrown))
end

add_rule((RETURN_TYPE,); serves=:all) do context, call
    length(call) == 3 && call[3] isa DataType && return RETURN_TYPE(Tuple{dispatch_type(call[2]),call[3].parameters...})
    return has_shadow(call) ? DECLINED : RETURN_TYPE(call[2:end]...)
end

add_rule((unsafe_wrap,); serves=:all) do context, call
    context isa Path && cannot_stage()
    release!(context, call, "is reached through `unsafe_wrap`")
    array = natively(context, call)
    array isa Union{Array,Memory} && push!(context.session.wrapped, array isa Array ? memory_of(array) : array)
    return array
end

add_rule((Core.eval,), Tuple{Module,Any}; serves=:all) do context, call
    context isa Path && cannot_stage()
    named, code = Summary(), plain(call[3])
    note_syntax!(named, call[2], macroexpand(call[2], code))
    release!(context, add_spliced!(Any[named, call[3]], code), "is within reach of `eval`")
    return natively(context, call)
end

"Add the lists in which the expression `x` holds values, which a search for state passes over."
function add_spliced!(found::Vector{Any}, x)::Vector{Any}
    x isa Expr && foreach(part -> add_spliced!(found, part), push!(found, x.args)[end])
    return found
end

# Printing happens while tracing, and shows the plain values. Text that the code can read again remembers where it came from.

function as_text(context::Context, call::Vector{Any})
    context isa Path && cannot_stage()
    value, sources = natively(context, call), nodes_in(context, call)
    value isa AbstractString && return derived(context, value, sources)
    is_kept = any(i -> plain(call[i]) isa Union{IOBuffer,IOContext{IOBuffer}}, eachindex(call))
    is_kept && context.replayed && foreach(node -> guard!(context, node), sources)
    return value
end

add_rule(as_text, (print, println, show, display, printstyled, string, repr, sprint, Base.print_to_string, Base.CoreLogging.handle_message); serves=:traced)
NAMED_RULES[(:Printf, :format)] = Rule(Tuple, as_text, :traced)

# Its tasks would take turns in any case, since a trace belongs to one.
function substitute(::typeof(Threads.threading_run), work, _)
    for thread in 1:Threads.threadpoolsize()
        work(thread)
    end
end

add_rule((put!,), Tuple{Channel,Any}) do tape, call
    release!(tape, call[3:3], "is sent through a channel")
    return natively(tape, call)
end

"A copy of `x` and of all that it holds. `copies` has those of the mutable objects so far."
function deep_copy(context::Context, x, copies::IdDict{Any,Any})
    T = type_of(x)
    (is_dtype(T) || x isa Derived || (!(x isa Shadow) && (isbits(x) || x isa Union{Symbol,String,Module,Type,Method}))) && return x
    haskey(copies, x) && return copies[x]
    tape = context::Tape
    holds_shadows(tape, Any[x]) || return Base.deepcopy_internal(x, copies)
    if x isa Memory
        memory = copies[x] = Core.memorynew(T, stored_count(x))
        is_flat(element_type(x)) && (copy_elements!(tape, first_place(memory), first_place(x), stored_count(x)); return memory)
        for i in 1:stored_count(x)
            (item = element(tape, x, i)) === UNSET || set_element!(tape, memory, i, deep_copy(tape, item, copies))
        end
        return memory
    end
    x isa MemoryRef && return Core.memoryrefnew(first_place(deep_copy(tape, getfield(x, :mem), copies)), position_of(x), false)
    # Their order rests on the identity of their keys.
    x isa Union{IdDict,Dict} && ismutabletype(keytype(x)) && !(keytype(x) <: Union{String,Symbol}) && refuse_type(T)
    result, parts = ismutabletype(T) ? (copies[x] = x isa Array ? new_struct(T, fields_of(x)) : blank_struct(T)) : nothing, all_fields(tape, x)
    for i in eachindex(parts)
        parts[i] === UNSET && continue
        parts[i] = deep_copy(tape, parts[i], copies)
        result === nothing || set_field!(tape, result, i, parts[i])
    end
    return result === nothing ? build(tape, T, defined_fields(parts)) : result
end

add_rule((tape, call) -> deep_copy(tape, call[2], IdDict{Any,Any}()), (deepcopy,), Tuple{Any})

"`x`, a tree of numbers and arrays, with no gradient flowing back through it."
Primitives.stop_gradient(x) = x

const STOPPED = Form(stop_gradient, Any)

add_rule((stop_gradient,), Tuple{Any}; serves=:both) do context, call
    x = call[2]
    x isa Shadow && is_dtype(type_of(x)) && return compute(context, STOPPED, Any[x], plain(x))
    context isa Path && return is_dtype(type_of(x)) ? x : type_of(x) <: Union{Tuple,Array} ? dispatch(context, Any[map, stop_gradient, x]) : cannot_stage()
    leaves, tree = flatten(x, is_stored)
    for (i, leaf) in enumerate(leaves)
        is_surely_traced(context.session, leaf) || continue
        leaves[i] = tracked(context, leaf isa Array ? copied(leaf, shape_vector(leaf)) : plain(leaf), stop_gradient(traced(context, leaf)))
    end
    return assemble(tree, leaves)
end
