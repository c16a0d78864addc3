# `jit`: a function as the programs that it has been traced into, each with what must hold for it to run.

"A program for calls with these `arguments`. It takes their leaves, then the `state`, and then the `constants`."
struct Compiled
    arguments::Tree
    "The types of the leaves and the state."
    types::Vector{ArrayType}
    "What `f` reads and has been seen to change: numbers in a field or a global, and, at position 0, arrays."
    state::Vector{Place}
    constants::Vector{Any}
    executable::Executable
    result::Tree
    "Which leaves and places `f` writes. Their new values follow the result among the outputs."
    written::Ints
    snapshot::Snapshot
    generation::UInt
end

"What [`jit`](@ref) returns."
mutable struct Jitted <: Function
    const f::Any
    "The latest first. The vector is replaced and never changed, so other threads may read it."
    @atomic programs::Vector{Compiled}
    @atomic varying::Vector{Place}
    "How many calls in a row have found no program, and why the last one left none."
    misses::Int
    obstacle::String
end

"""
    jit(f) -> f, compiled

A function that gives what `f` gives, from a compiled program. `jit(x -> grad(f, x))` is the fast way to a gradient.

`f` is traced at the first call, and again for other types or sizes, if a branch outside a captured loop goes the other
way, or if a method, a rule or state that it reads has changed. Numbers and arrays of that state which keep changing
become inputs of the program, and writes into them or into array arguments are repeated on each call. Results are new arrays.

Printing and logging happen only while `f` is traced. A function that draws random numbers, calls Python, or uses
a clock, a file or a `ccall` runs uncompiled, with a warning. So does a derivative at a tie.

```julia-repl
julia> slope = jit(x -> grad(v -> sum(abs2, v), x)[2][1]);

julia> slope([1.0, 2.0])
2-element Vector{Float64}:
 2.0
 4.0
```
"""
jit(f) = Jitted(f, Compiled[], Place[], 0, "")

Base.show(io::IO, jitted::Jitted) = print(io, "jit(", function_name(jitted.f), ")")
Base.show(io::IO, ::MIME"text/plain", jitted::Jitted) = show(io, jitted)

const MAX_PROGRAMS = 16

"After so many calls in a row that found no program, tracing is tried less and less often."
const MAX_MISSES = 8

@noinline (jitted::Jitted)(args...; options...) = call_jitted(jitted, Any[values(options), args...])

"`items` are the keywords and then the other arguments."
function call_jitted(jitted::Jitted, items::Vector{Any})
    notice_rule_state()
    programs, generation = @atomic(jitted.programs), CPU.generation()
    for compiled in programs
        inputs = Any[]
        compiled.generation == generation && gather_all!(inputs, compiled, compiled.arguments.children, items) || continue
        is_unchanged(compiled.snapshot) || (notice_changes!(jitted, compiled.snapshot); continue)
        value = run_compiled(compiled, inputs)
        value === DECLINED && continue
        jitted.misses = 0
        compiled === programs[1] || @atomic jitted.programs = [compiled; filter(other -> other !== compiled, programs)]
        return value
    end
    misses = jitted.misses += 1
    misses == MAX_MISSES && @warn "$jitted is traced anew or runs uncompiled on every call, which is slow: it $(jitted.obstacle)." _file = nothing
    value = misses <= MAX_MISSES || ispow2(misses) ? untraced(compile!, jitted, items) : DECLINED
    return value === DECLINED ? invokelatest(jitted.f, items[2:end]...; items[1]...) : value
end

function gather_all!(inputs::Vector{Any}, compiled::Compiled, trees::Vector{Tree}, items::Vector{Any})
    length(trees) == length(items) || return false
    for i in eachindex(trees)
        gather!(inputs, compiled, trees[i], items[i]) || return false
    end
    return true
end

"Add the leaves of `x` to `inputs`, and return whether it is what `tree` and the program's types say."
function gather!(inputs::Vector{Any}, compiled::Compiled, tree::Tree, x)::Bool
    (; kind, model, children) = tree
    kind === :static && return x === model || (x isa Array && same_elements(x, model))
    if is_leaf(tree)
        (; dtype, shape) = compiled.types[length(inputs)+1]
        kind === :number && return typeof(x) === dtype && (push!(inputs, x isa Float64 ? Float64[x] : boxed(x)); true)
        x isa Array && element_type(x) === dtype || return false
        sizes = getfield(x, :size)
        nfields(sizes) == length(shape) || return false
        for axis in eachindex(shape)
            getfield(sizes, axis)::Int == shape[axis] || return false
        end
        push!(inputs, x)
        return true
    end
    (kind === :tuple || kind === :named || kind === :struct) && return typeof(x) === model && gather_all!(inputs, compiled, children, fields_of(x))
    found, other, parts = branches_of(nothing, x)
    return found === kind && same_model(model, other) && gather_all!(inputs, compiled, children, parts)
end

value_at((; owner, position)::Place) = owner isa GlobalRef ? invokelatest(global_value, owner) : position == 0 ? owner : getfield(owner, position)

"Whether a written array of `inputs` is also another of them, or other state. The program would take the two for separate."
function is_aliased(inputs::Vector{Any}, written::Ints, snapshot::Snapshot, leaves::Int)
    for i in written
        i <= leaves && inputs[i] in snapshot.subjects && return true
        for j in eachindex(inputs)
            i != j && inputs[i] isa Array && inputs[j] isa Array && memory_of(inputs[i]) === memory_of(inputs[j]) && return true
        end
    end
    return false
end

function run_compiled(compiled::Compiled, inputs::Vector{Any})
    (; state, written, executable), leaves = compiled, length(inputs)
    for place in state
        x = value_at(place)
        gather!(inputs, compiled, Tree(x isa Array ? :array : :number, nothing, Tree[]), x) || return DECLINED
    end
    isempty(written) || !is_aliased(inputs, written, compiled.snapshot, leaves) || return DECLINED
    outputs = try
        run_plan(executable, append!(inputs, compiled.constants))
    catch error
        # Tracing again gives the other branch, or Julia's own error.
        error isa Union{InterruptException,OutOfMemoryError} ? rethrow() : return DECLINED
    end
    types = IR.output_types(executable.flat)
    for i in eachindex(outputs)
        outputs[i] === nothing && (outputs[i] = zeros_node(types[i]).value)
    end
    for (i, output) in zip(written, view(outputs, length(outputs)-length(written)+1:length(outputs)))
        (; owner, position) = i <= leaves ? Place(inputs[i], 0) : state[i-leaves]
        owner isa Array ? copy_numbers!(first_place(owner), first_place(output), stored_count(owner)) :
        owner isa GlobalRef ? invokelatest(setglobal!, owner.mod, owner.name, output[1]) : overwrite_field!(owner, position, output[1])
    end
    return result_from(compiled.result, outputs, types, Ref(0))
end

"`assemble`, for speed without all that only a trace needs."
function result_from(tree::Tree, outputs::Vector{Any}, types::Vector{IRType}, taken::Base.RefValue{Int})
    (; kind, model, children) = tree
    kind === :static && return model
    kind === :fresh && return deepcopy(model)
    if is_leaf(tree)
        output, shape = outputs[taken[]+=1], (types[taken[]]::ArrayType).shape
        kind === :number && return output isa Vector{Float64} ? output[1] : element_at(output, 1)
        array = length(shape) == 1 ? output : array_at(first_place(output), shape)
        return model === nothing ? array : BitArray(array)
    end
    parts = Any[result_from(child, outputs, types, taken) for child in children]
    kind === :dict || kind === :list || return new_struct(model, parts)
    return untraced(assemble, Tree(kind, model, Tree[Tree(:static, part, Tree[]) for part in parts]), Any[])
end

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

"Make the call by tracing it, and keep its program if that stands for the function."
function compile!(jitted::Jitted, items::Vector{Any})
    leaves, arguments = flatten_all(items, is_stored)
    reach = reach_of(static_parts!(Any[jitted.f], arguments))
    replay, tape = Replay(; reach, guards_domains=true), Tape(; replayed=true, isolated=true)
    (; snapshot), original = replay, Snapshot()
    add_state!(original, reach)
    state = filter(place -> place.owner in snapshot.subjects && is_stored(value_at(place)), @atomic jitted.varying)
    foreach(place -> exempt!(snapshot, place), state)
    sources = append!(copy(leaves), Any[value_at(place) for place in state])
    outcome = try
        @with REPLAY => replay recording_on(() -> trace_for_replay(jitted, tape, arguments, sources, state), tape)
    catch error
        # What only a replayed program cannot do, a plain call may.
        error isa ProgramError && error.kind === :no_rule ? "cannot be traced into one program" : rethrow()
    end
    if outcome isa String || is_aliased(sources, outcome.written, snapshot, length(leaves))
        jitted.obstacle = outcome isa String ? outcome : "writes into an array that it reaches in two ways"
        undo!(original)
        return DECLINED
    end
    (; program, operands, value, result, written, copies) = outcome
    foreach(i -> i <= length(leaves) && copyto!(leaves[i], copies[i]), written)
    for place in state
        place.position == 0 || shade_field!(tape, place.owner, place.position, nothing)
    end
    result = replayable(tape, result, snapshot)
    reason = replay.calls_python ? "calls Python" : result === nothing ? "returns an object that cannot be made again" : obstacle(replay, tape)
    if reason === nothing
        types, constants = ArrayType[node.type for node in operands[eachindex(sources)]], Any[node.value for node in operands[length(sources)+1:end]]
        executable, generation = executable_for(program), CPU.generation()
        compiled = Compiled(arguments, types, state, constants, executable, result, written, snapshot, generation)
        @atomic jitted.programs = [compiled; first(filter(other -> other.generation == generation, @atomic jitted.programs), MAX_PROGRAMS - 1)]
    else
        notice_changes!(jitted, snapshot, tape)
    end
    jitted.obstacle = something(reason, "gets other sizes, or takes other branches, on each")
    return value
end

"The program of the call and what else it leaves, or what it does that cannot be repeated."
function trace_for_replay(jitted::Jitted, tape::Tape, arguments::Tree, sources::Vector{Any}, state::Vector{Place})
    count = length(sources) - length(state)
    inputs = Node[input_node(tape, node; is_variable=false) for node in untraced(nodes_of, sources)::Vector{Node}]
    copies = leaf_values(arguments, inputs[1:count])
    for ((; owner, position), node) in zip(state, inputs[count+1:end])
        owner isa Array ? shade_window!(tape, first_place(owner), operand_on(tape, node), stored_count(owner)) :
        owner isa GlobalRef ? write_global!(tape, owner, value_of(node, true)) : shade_field!(tape, owner, position, value_of(node, true))
    end
    held(place::Place) = place.owner isa GlobalRef ? read_global(tape, place.owner) : place.position == 0 ? place.owner : field(tape, place.owner, place.position)
    items = assemble_all(arguments, copies)
    before = Any[marks_of(x) for x in append!(copy(copies), Any[held(place) for place in state])]
    value = call_value(with_options(items[1], Any[jitted.f, items[2:end]...]))
    tape.builder.source = NO_SOURCE
    now, layout = flatten_all(items, is_stored)
    same_layout(layout, arguments) && all(i -> now[i] === copies[i] || now[i] === plain(copies[i]) === settled(copies[i]), 1:count) ||
        return "changes an object among its arguments"
    append!(now, Any[held(place) for place in state])
    written = findall(i -> (i > count || now[i] isa Array) && !same_marks(before[i], marks_of(now[i])), eachindex(now))
    results, result = flatten(value, is_result_operand)
    outputs = nodes_of([results; now[written]])
    all(i -> outputs[length(results)+i].type == inputs[written[i]].type, eachindex(written)) || return "changes the size or the type of what it reads"
    return (; program=program_of(tape, outputs), operands=Vector{Node}(tape.operands), value=plain(value), result, written, copies)
end
