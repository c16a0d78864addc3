# Which traced values a call can reach, and what must happen before code that is not interpreted gets them.

const EVALUATES = (:eval, :EvalInto, :include, :include_string)

"These can get at memory that no value names."
const FINDS_HIDDEN_STATE = (:getglobal, :task_local_storage, :unsafe_wrap, :unsafe_pointer_to_objref, EVALUATES...)

finds_hidden_state(reach::Reach) = reach.hides_values || any(use -> use.name in FINDS_HIDDEN_STATE, reach.unchecked)

"The global variables and mutable objects in `reach` that hold shadows."
function holders_in(session::Session, reach::Reach)
    found = Any[pair.first for pair in reach.objects if has_shadows(session, pair.first)]
    for name in [reach.variables; reach.logs]
        has_shadows(session, name) && push!(found, name)
    end
    for name in reach.logs
        has_shadows(session, global_value(name)) && push!(found, global_value(name))
    end
    for pointer in reach.pointers, memory in keys(session.memories)
        UInt(pointer) in extent(memory) && push!(found, memory)
    end
    # Evaluated code may name any global.
    any(use -> use.name in EVALUATES, reach.unchecked) && append!(found, keys(session.globals))
    return found
end

"Whether `x` is a number, or an array of them that is seen at a glance to hold no shadow."
is_surely_plain(session::Session, x) =
    is_dtype(typeof(x)) || x isa Union{Nothing,Symbol,String} || (x isa Array && is_dtype(element_type(x)) && !has_shadows(session, x))

is_surely_traced(session::Session, x) = x isa Shadow || (x isa Array && has_shadows(session, x))

"Whether the `values`, or the code and the state that they lead to, hold shadows; with `may_call`, or can get at any when called."
function holds_shadows(tape::Tape, values::Vector{Any}, may_call::Bool=false)
    session = tape.session
    any(i -> is_surely_traced(session, values[i]), eachindex(values)) && return true
    all(i -> is_surely_plain(session, values[i]), eachindex(values)) && return false
    reach = reach_of(may_call && session.scope !== nothing ? push!(copy(values), session.scope) : values)
    return (may_call && finds_hidden_state(reach)) || !isempty(holders_in(session, reach))
end

function add_nodes!(found::Vector{Node}, x)::Vector{Node}
    x isa Scalar && push!(found, node_of(x))
    x isa Derived && append!(found, x.sources)
    for part in (x isa Aggregate ? x.fields : Any[])
        add_nodes!(found, part)
    end
    return found
end

"The statements for all that the `values` hold or lead to, with their values."
function nodes_in(tape::Tape, values::Vector{Any})
    session, found = tape.session, foldl(add_nodes!, values; init=Node[])
    all(i -> values[i] isa Scalar || values[i] isa Union{OrdinalRange,Colon} || is_surely_plain(session, values[i]), eachindex(values)) && return found
    for holder in holders_in(session, reach_of(values))
        holder isa Array && (holder = memory_of(holder))
        if holder isa Memory
            storage = session.memories[holder]::Storage
            if storage.node !== nothing
                isempty(storage.cells) && storage.node.value !== nothing ? push!(found, storage.node) :
                push!(found, node_on(tape, whole_memory(tape, holder, storage), copied(holder)))
            else
                foreach(position -> add_nodes!(found, storage.cells[position]), sort!(collect(keys(storage.cells))))
            end
        else
            foldl(add_nodes!, holder isa GlobalRef ? Any[session.globals[owned(holder)]] : session.fields[holder]; init=found)
        end
    end
    return found
end

"Guard all that the `values` hold or lead to."
guard_all!(tape::Tape, values::Vector{Any}) = foreach(node -> guard!(tape, node), nodes_in(tape, values))

"Fix `nodes` by guards, unless one is differentiated: then refuse what `happens` to it."
function fix!(tape::Tape, nodes::Vector{Node}, happens::String)
    foreach(node -> has_gradient(node) ? refuse_escape(tape, node, happens) : guard!(tape, node), nodes)
end

"Make all that the `values` lead to plain, for code that may read and write it unseen."
function release!(tape::Tape, values::Vector{Any}, happens::String)
    holds_shadows(tape, values) || return
    fix!(tape, nodes_in(tape, values), happens)
    (; fields, memories, globals) = tape.session
    for holder in holders_in(tape.session, reach_of(values))
        holder isa GlobalRef ? delete!(globals, owned(holder)) : holder isa Union{Array,Memory} ?
        delete!(memories, holder isa Array ? memory_of(holder) : holder) : delete!(fields, holder)
    end
end

"The plain value of `x`, on which Julia is about to decide something: a branch, a size or an index."
function decided(tape::MaybeTape, x)
    x isa Shadow || return x
    x isa Derived ? foreach(node -> guard!(tape, node), x.sources) : fix!(tape::Tape, add_nodes!(Node[], x), "is used as a plain number")
    x isa Scalar && !holds_floats(x.node) && (x.is_decided = x.node.tape === tape)
    return plain(x)
end

"`value`, which was computed from the bits or the text of the `sources`. A float made so would have lost its gradient."
function derived(tape::Tape, value, sources::Vector{Node})
    isempty(sources) && return value
    value isa Union{AbstractString,Signed,Unsigned} && return Derived(value, sources)
    is_float = value isa Union{AbstractFloat,Complex} || !isempty(flatten(value, is_differentiable)[1])
    is_float ? fix!(tape, sources, "is rebuilt from its bits or its text") : foreach(node -> guard!(tape, node), sources)
    return value
end

"Whether the shadow `x` has a node that `tape` has made, or a tape inside it."
function is_made_on(tape::Tape, x)::Bool
    x isa Node && return encloses(tape, x.tape)
    x isa Scalar && return is_made_on(tape, x.node)
    parts = x isa Aggregate ? x.fields : x isa Derived ? x.sources : x isa Storage ? Any[x.node, values(x.cells)...] : Any[]
    for part in parts
        is_made_on(tape, part) && return true
    end
    return false
end

"Whether the global variable or mutable object `x` itself holds such a shadow."
function holds_nodes_of(tape::Tape, x)
    (; fields, memories, globals) = tape.session
    x isa GlobalRef && return is_made_on(tape, get(globals, owned(x), nothing))
    x isa Union{Array,Memory} && return is_made_on(tape, get(memories, x isa Array ? memory_of(x) : x, nothing))
    for shadow in get(fields, x, Any[])
        is_made_on(tape, shadow) && return true
    end
    return false
end

"Whether `x` is or leads to one."
function leads_to_nodes_of(tape::Tape, x)
    (is_made_on(tape, x) || (x isa Pullback && any(node -> is_made_on(tape, node), x.call.operands))) && return true
    isbits(x) && return false
    for pair in reach_of(Any[x]).objects
        holds_nodes_of(tape, pair.first) && return true
    end
    return false
end

"Drop the shadows that `tape` has left, once what it did to the state has been undone."
function forget_nodes!(tape::Tape)
    (; fields, memories, globals) = tape.session
    for table in (fields, memories, globals), holder in collect(keys(table))
        holds_nodes_of(tape, holder) && delete!(table, holder)
    end
end

"Whether an object of this package holds traced values."
holds_live_nodes(x) = x isa Union{TracedFunction,JacobianOf} && (getfield(x, :f) isa Shadow) ||
                      any(node -> node.tape !== nothing, x isa Pullback ? x.call.operands : x isa TracedFunction ? x.constants : Node[])
