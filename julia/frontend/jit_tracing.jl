# A call of a jitted function that has found no program: it is traced, and its program is kept if that stands for the function.

"`tree`, in which what the trace has made is copied for each call; or `nothing` if it cannot be made again."
function replayable(tape::Tape, tree::Tree, snapshot::Snapshot)::Union{Nothing,Tree}
    (; kind, model, children) = tree
    (kind === :cycle || (kind === :static && (model === UNSET || leads_to_nodes_of(tape, model)))) && return nothing
    if kind === :static
        is_fresh = !isbits(model) && any(pair -> !(pair.first in snapshot.subjects), reach_of(Any[model]).objects)
        return is_fresh ? Tree(:fresh, deepcopy(model), children) : tree
    end
    parts = Union{Nothing,Tree}[replayable(tape, child, snapshot) for child in children]
    return any(isnothing, parts) ? nothing : Tree(kind, model, parts)
end

"The numbers and the arrays of numbers in `entry` that differ from its copy, or that hold what `tape` has computed."
function changed_places(entry::SnapshotEntry, tape::MaybeTape)
    x, old, found = entry.subject, entry.contents, Place[]
    (entry.name === GENERATOR || x isa Memory || (tape === nothing ? is_unchanged(entry) : !is_written(tape, entry))) && return found
    x isa Array && return is_stored(x) && getfield(x, :size) === getfield(old, :size) ? push!(found, Place(x, 0)) : found
    x isa GlobalRef && return is_dtype(typeof(old)) ? push!(found, Place(x, 0)) : found
    for (i, value) in enumerate(old::Vector{Any})
        is_dtype(typeof(value)) && !(x isa Union{Dict,IdDict}) && (field_at(x, i) !== value || field(tape, x, i) isa Shadow) && push!(found, Place(x, i))
    end
    return found
end

function notice_changes!(jitted::Jitted, snapshot::Snapshot, tape::MaybeTape=nothing)
    varying = copy(@atomic jitted.varying)
    for entry in snapshot.entries, place in changed_places(entry, tape)
        any(other -> other === place, varying) || push!(varying, place)
    end
    @atomic jitted.varying = varying
    tape === nothing && (jitted.obstacle = "reads state that keeps changing")
end

"Have `snapshot` accept any number, or any elements, at `place`."
function exempt!(snapshot::Snapshot, (; owner, position)::Place)
    at = findfirst(entry -> entry.subject === owner, snapshot.entries)::Int
    position == 0 ? deleteat!(snapshot.entries, at) : (snapshot.entries[at].contents[position] = Varying(typeof(getfield(owner, position))))
end

"Whether `place` is among the state in `snapshot`, and still holds what a program can take."
can_be_input(place::Place, snapshot::Snapshot) = place.owner in snapshot.subjects && (place.owner isa Array || is_dtype(typeof(value_at(place))))

"Make the call by tracing it, on copies of the arguments. If these cannot stand for them, undo it and decline."
function compile!(jitted::Jitted, items::Vector{Any})
    given = Flattening(; takes=is_stored)
    arguments = try
        flatten_all!(given, items)
    catch error
        error isa Union{ArgumentError,ProgramError} || rethrow()
        jitted.obstacle = "gets an argument that is nested too deeply"
        return DECLINED
    end
    leaves, reach = given.leaves, reach_of(static_parts!(Any[jitted.f], arguments))
    replay, tape = Replay(; reach, guards_domains=true), Tape(; replayed=true, isolated=true)
    snapshot = replay.snapshot
    state = filter(place -> can_be_input(place, snapshot), @atomic jitted.varying)
    sources, has_written = append!(copy(leaves), Any[value_at(place) for place in state]), Ref(false)
    outcome = try
        @with REPLAY => replay recording_on(() -> trace_for_replay(jitted, tape, arguments, sources, state, has_written), tape)
    catch error
        # What only a replayed program cannot do, a plain call may. That also leaves in the arguments what was written before an error.
        error isa InterruptException || !(has_written[] || (error isa ProgramError && error.kind === :no_rule)) ? rethrow() : "cannot be traced into one program"
    end
    if !(outcome isa String) && writes_shared_part(given, outcome.written, state, snapshot, tape)
        outcome = "writes into an object that it reaches in two ways"
    end
    if outcome isa String
        jitted.obstacle = outcome
        undo!(replay)
        return DECLINED
    end
    (; program, operands, value, result, written, copies) = outcome
    foreach(i -> i <= length(leaves) && copyto!(leaves[i], copies[i]), written)
    for place in state
        exempt!(snapshot, place)
        place.position == 0 || shade_field!(tape, place.owner, place.position, nothing)
    end
    result = replayable(tape, result, snapshot)
    reason = replay.calls_python ? "calls Python" : result === nothing ? "returns an object that cannot be made again" : obstacle(replay, tape)
    if reason === nothing
        types, constants = ArrayType[node.type for node in operands[eachindex(sources)]], Any[node.value for node in operands[length(sources)+1:end]]
        executable, generation = executable_for(program), CPU.generation()
        state_parts = IdSet{Any}(shared_part(subject) for subject in snapshot.subjects)
        compiled = Compiled(arguments, types, state, constants, executable, result, written, snapshot, state_parts, replay.outside, generation)
        @atomic jitted.programs = [compiled; first(filter(other -> other.generation == generation, @atomic jitted.programs), MAX_PROGRAMS - 1)]
    else
        notice_changes!(jitted, snapshot, tape)
    end
    jitted.obstacle = something(reason, "gets other sizes, or takes other branches, on each")
    return value
end

"Whether the trace has written into an argument that is also another one or state, or into state that is also an argument."
function writes_shared_part(given::Flattening, written::Ints, state::Vector{Place}, snapshot::Snapshot, tape::Tape)
    parts = Any[shared_part(leaf) for leaf in given.leaves]
    own, owners = union!(IdSet{Any}(parts), keys(given.containers)), IdSet{Any}(place.owner for place in state)
    for i in written
        is_shared = i > length(parts) ? shared_part(state[i-length(parts)].owner) in own :
                    count(part -> part === parts[i], parts) > 1 || any(entry -> shared_part(entry.subject) === parts[i], snapshot.entries)
        is_shared && return true
    end
    # An input holds traced values whether it is written or not.
    return any(entry -> shared_part(entry.subject) in own && (entry.subject in owners ? !is_unchanged(entry) : is_written(tape, entry)), snapshot.entries)
end

"The program of the call and what else it leaves, or what it does that cannot be repeated. After an error, it `has_written` into its arguments or not."
function trace_for_replay(jitted::Jitted, tape::Tape, arguments::Tree, sources::Vector{Any}, state::Vector{Place}, has_written::Ref{Bool})
    count = length(sources) - length(state)
    inputs = Node[input_node(tape, node; is_variable=false) for node in untraced(nodes_of, sources)::Vector{Node}]
    copies = leaf_values(arguments, inputs[1:count])
    for ((; owner, position), node) in zip(state, inputs[count+1:end])
        owner isa Array ? shade_window!(tape, first_place(owner), operand_on(tape, node), stored_count(owner)) :
        owner isa GlobalRef ? write_global!(tape, owner, value_of(node, true)) : shade_field!(tape, owner, position, value_of(node, true))
    end
    held(place::Place) = place.owner isa GlobalRef ? read_global(tape, place.owner) : place.position == 0 ? place.owner : field(tape, place.owner, place.position)
    items = assemble_all(arguments, copies)
    start = append!(copy(copies), Any[held(place) for place in state])
    before = Any[x isa Array ? marks_of(x) : nothing for x in start]
    is_same(x, i::Int) = x isa Array ? x === start[i] && same_marks(before[i], marks_of(x)) : x === start[i] || x === settled(start[i])
    value = try
        call_value(with_options(items[1], Any[jitted.f, items[2:end]...]))
    catch
        now, layout = flatten_all(items, is_stored)
        has_written[] = !(same_layout(layout, arguments) && all(i -> is_same(now[i], i), 1:count))
        rethrow()
    end
    tape.builder.source = NO_SOURCE
    now, layout = flatten_all(items, is_stored)
    same_layout(layout, arguments) && all(i -> now[i] === start[i] || now[i] === settled(start[i]), 1:count) ||
        return "changes an object among its arguments"
    append!(now, Any[held(place) for place in state])
    written = findall(i -> !is_same(now[i], i), eachindex(now))
    all(i -> type_of(now[i]) === type_of(start[i]), written) || return "changes the type of what it reads"
    results, result = flatten(value, is_unwrapped)
    outputs = nodes_of([results; now[written]])
    all(i -> outputs[length(results)+i].type == inputs[written[i]].type, eachindex(written)) || return "changes the size of an array that it reads"
    return (; program=program_of(tape, outputs), operands=Vector{Node}(tape.operands), value=plain(value), result, written, copies)
end
