# The state that a trace has read, as it was before. A trace that leaves it unchanged stands for its
# function for as long as it stays so.

"A global variable or a mutable object, with what it held."
struct SnapshotEntry
    subject::Any
    contents::Any
    name::Symbol
end

"Copies of state, and the task's random numbers when the first was made."
@kwdef struct Snapshot
    entries::Vector{SnapshotEntry} = SnapshotEntry[]
    subjects::IdSet{Any} = IdSet{Any}()
    "The globals that the trace writes and does not read. A replay leaves them alone."
    logs::Vector{GlobalRef} = GlobalRef[]
    generator::Xoshiro = copy(Random.default_rng())
end

function contents_of(x)
    x isa GlobalRef && return global_value(x)
    return x isa Union{Array,Memory} ? copy(x) : fields_of(x)
end

"In place of a field that is an input of the program, and so may hold any number of this `type`."
struct Varying
    type::DataType
end

function is_unchanged(entry::SnapshotEntry)::Bool
    x, old = entry.subject, entry.contents
    x isa GlobalRef && return invokelatest(global_value, x) === old
    x isa Union{Array,Memory} && return same_elements(x, old)
    for (i, value) in enumerate(old::Vector{Any})
        (value isa Varying ? typeof(field_at(x, i)) === value.type : field_at(x, i) === value) || return false
    end
    return true
end

"Whether `a` and `b` have one type and size, and identical elements."
function same_elements(a, b)::Bool
    extent = a isa Array ? :size : :length
    typeof(a) === typeof(b) && getfield(a, extent) === getfield(b, extent) || return false
    T = element_type(a)
    is_dtype(T) && return GC.@preserve a b Libc.memcmp(address_of(first_place(a)), address_of(first_place(b)), stored_count(a) * Core.sizeof(T)::Int) == 0
    for i in 1:stored_count(a)
        element_at(a, i) === element_at(b, i) || return false
    end
    return true
end

is_unchanged(snapshot::Snapshot) = all(is_unchanged, snapshot.entries)

function restore!(entry::SnapshotEntry)
    x, old = entry.subject, entry.contents
    if x isa GlobalRef
        old isa Unset || invokelatest(setglobal!, Base.binding_module(x.mod, x.name), x.name, old)
    elseif x isa Union{Array,Memory}
        copyto!(x isa Vector ? resize!(x, length(old)) : x, old)
    elseif !any(((i, value),) -> value isa Ptr && field_at(x, i) !== value, enumerate(old::Vector{Any}))  # what it pointed to may be freed
        for (i, value) in enumerate(old::Vector{Any})
            value isa Union{Unset,Varying} || overwrite_field!(x, i, value)
        end
    end
end

"A module may have imported the variable, and `GlobalRef`s are equal only if their modules are."
owned(name::GlobalRef) = isdefinedglobal(name.mod, name.name) ? GlobalRef(Base.binding_module(name.mod, name.name), name.name) : name

is_in_snapshot(snapshot::Snapshot, name::GlobalRef) = name in snapshot.subjects || global_value(name) in snapshot.subjects

"Add the state in `reach`. Returns the name of one that an earlier call of the trace has logged to, if any."
function add_state!(snapshot::Snapshot, reach::Reach)
    subjects = append!(Pair{Any,Symbol}[Pair{Any,Symbol}(owned(name), name.name) for name in reach.variables], reach.objects)
    for pair in subjects
        pair.first in snapshot.subjects && continue
        push!(snapshot.subjects, pair.first)
        push!(snapshot.entries, SnapshotEntry(pair.first, contents_of(pair.first), pair.second))
    end
    read_back = findfirst(name -> is_in_snapshot(snapshot, name), snapshot.logs)
    union!(snapshot.logs, filter!(name -> !is_in_snapshot(snapshot, name), map(owned, reach.logs)))
    return read_back === nothing ? nothing : snapshot.logs[read_back].name
end

"One call that is traced to be replayed."
@kwdef mutable struct Replay
    const reach::Reach
    const snapshot::Snapshot = Snapshot()
    "Whether to stop where Julia would throw a `DomainError`, which matters if something may catch it."
    const guards_domains::Bool = false
    "How many entries of the snapshot are from earlier calls."
    const earlier::Int = length(snapshot.entries)
    const logged::Union{Nothing,Symbol} = invokelatest(add_state!, snapshot, reach)
    const generator::Xoshiro = copy(Random.default_rng())
    "Whether it has caught an error that an operation threw because of its operands. No guard records that."
    has_thrown::Bool = false
    "Whether a derivative in it is taken at a tie that no guard can tell from others."
    is_at_tie::Bool = false
    calls_python::Bool = false
    "Whether the program calls a function with a rule anew on each run."
    calls_out::Bool = false
    "What those functions can reach, as it was at their first call. They read it from Julia, where a run changes nothing until it ends."
    const outside::Snapshot = Snapshot()
    has_moved_outside::Bool = false
end

"The program will call code that has this `reach`."
function note_call_out!(replay::Replay, reach::Reach)
    invokelatest(add_state!, replay.outside, reach)
    replay.calls_out = true
    replay.has_moved_outside |= !is_unchanged(replay.outside) ||
                                any(entry -> entry.subject in replay.outside.subjects && !is_unchanged(entry), replay.snapshot.entries)
end

const REPLAY = ScopedValue{Union{Nothing,Replay}}(nothing)

"Undo what has been done to the state in `snapshot`, and take the task's generator back."
function undo!(snapshot::Snapshot, generator::Xoshiro=snapshot.generator)
    foreach(entry -> is_unchanged(entry) || restore!(entry), snapshot.entries)
    copy!(Random.default_rng(), generator)
    return nothing
end

undo!(replay::Replay) = undo!(replay.snapshot, replay.generator)

function has_drawn(replay::Replay)
    before, now = replay.generator, copy(Random.default_rng())
    # Starting a task moves the last word, from which the task gets a generator of its own.
    ((before.s0, before.s1) != (now.s0, now.s1) || (replay.reach.draws && before.s4 != now.s4)) && return true
    return any(entry -> entry.name === GENERATOR && !is_unchanged(entry), replay.snapshot.entries)
end

"A method that has been neither compiled nor interpreted has never run."
may_have_run(reach::Reach, method::Union{Nothing,Method}) =
    method === nothing || !isempty(Base.specializations(method)) || @lock CODE_LOCK haskey(reach.index.bodies, method)

"Whether `tape`, which has ended, has changed the state of `entry`, if only by storing a traced value that equals the old one."
is_written(tape::Tape, entry::SnapshotEntry) = !is_unchanged(entry) || holds_nodes_of(tape, entry.subject)

"Why the finished call cannot be replayed, as what it does, or `nothing`."
function obstacle(replay::Replay, tape::Tape)
    has_drawn(replay) && return "draws random numbers"
    changed = findfirst(entry -> is_written(tape, entry), replay.snapshot.entries)
    name = changed === nothing ? replay.logged : replay.snapshot.entries[changed].name
    name === GIVEN && return "changes a Julia object that it reads"
    name === nothing || return "changes `$name` in Julia, and reads it"
    (replay.has_moved_outside || !is_unchanged(replay.outside)) && return "changes an object in Julia that a function with a rule can read"
    replay.has_thrown && return "catches an error in Julia that depends on values"
    replay.is_at_tie && return "takes a derivative in Julia at a tie"
    for (; name, method, is_behind_rule) in replay.reach.unchecked
        may_have_run(replay.reach, method) && !(is_behind_rule && replay.calls_out) && return "uses `$name` in Julia, whose result cannot be checked"
    end
    return nothing
end

# A user's rule for a primitive is traced when a program is loaded, and programs are kept by generation.

"The state that those rules read, and the generation in which they were found."
const PRIMITIVE_RULES = Ref((Snapshot(), zero(UInt)))

"Start a new generation if the state that a user's rule for a primitive reads has changed."
function notice_rule_state()
    snapshot, generation = PRIMITIVE_RULES[]
    if !is_unchanged(snapshot)
        Core.eval(Module(), :(rule_state_changed() = nothing))
    elseif generation == CPU.generation()
        return
    end
    rules, snapshot = primitive_rules(), Snapshot()
    isempty(rules) || invokelatest(add_state!, snapshot, reach_of(Any[invokelatest(summarise, rule) for rule in rules]))
    PRIMITIVE_RULES[] = (snapshot, CPU.generation())
    return
end
