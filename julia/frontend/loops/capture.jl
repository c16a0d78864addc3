# Capturing the rest of a loop that is being interpreted: when to try, running the nest, and going on after it.

"How far the interpreter has come in a loop."
mutable struct Progress
    rounds::Int
    "The length of the tape when it began, and the round before which it is not captured."
    const start::Int
    next_try::Int
end

"A loop is worth compiling if it would record this many statements, or has this many rounds."
const LONG_TRACE, MANY_ROUNDS = 1000, 512

"From this many rounds on, a loop is staged before its first one, to see what it would record."
const SOME_ROUNDS = 48

"The time to compile a body grows faster than its size. So a large one needs a round for every so many of its items."
const LARGE_BODY, ITEMS_PER_ROUND = 4000, 20

"Operations on arrays this large are faster as statements of their own, up to this many rounds."
const WIDE_ARRAY, MAX_WIDE_ROUNDS = 256, 2000

"At the head of `loop`, before a round. Returns whether it has been captured, and `frame` has moved on."
function at_head!(tape::Tape, frame::Frame, loop::Loop, is_again::Bool)
    IR.check_interrupt()
    # To capture an inner loop costs about as much as to record a long trace.
    body, statements = frame.target.body::Body, length(tape.builder.statements) + LONG_TRACE ÷ 4 * tape.nests
    frame.progress === nothing && (frame.progress = Dict{Int,Any}())
    progress = (is_again ? get(frame.progress, loop.head, nothing) : nothing)::Union{Nothing,Progress}
    progress === nothing ? (progress = frame.progress[loop.head] = Progress(0, statements, 0)) : (progress.rounds += 1)
    (; rounds), recorded = progress, statements - progress.start
    rounds >= progress.next_try || return false
    counter = counter_of(tape, body, loop, frame.registers)
    # A loop that gives no hint of its length is taken to be halfway.
    left = counter !== nothing ? counter.count::Int : rounds > 0 ? rounds :
           loop.latch != 0 ? length_hint(frame.registers[body.steps[loop.latch].args[2]]) : body.is_users ? 0 : maximum(length_hint, frame.call)
    is_long = left >= MANY_ROUNDS || (rounds > 0 && left > 1 && recorded * float(left) >= LONG_TRACE * rounds)
    # In a replayed program, each branch that is not captured is a guard.
    is_long || (rounds == 0 && (left >= SOME_ROUNDS || (tape.replayed && body.is_users && left != 1))) || return false
    misses = get(tape.session.misses, (loop, is_long), 0)
    done = misses < 4 || ispow2(misses) ? capture!(tape, frame, loop, counter, left, is_long) : nothing
    if done === nothing || done < SOME_ROUNDS
        progress.next_try = 2 * rounds + 1
        done === nothing && (tape.session.misses[(loop, is_long)] = misses + 1)
    else
        progress.next_try = rounds + 1
    end
    # The round at which a nest has stopped is the interpreter's.
    return done !== nothing && done > 0 && frame.pc != loop.head
end

"The length of the longest array or range in `x`, which may be an iterator over it."
function length_hint(x, depth::Int=0)::Int
    x = plain(x)
    x isa Array && return stored_count(x)
    x isa Union{UnitRange{Int},Base.OneTo{Int},StepRange{Int,Int},StepRangeLen,SubArray} && return length(x)
    most = 0
    for i in 1:(depth < 3 && !ismutable(x) && !(x isa Function) && is_library(typeof(x).name.module) ? nfields(x) : 0)
        most = max(most, length_hint(field_at(x, i), depth + 1))
    end
    return most
end

"About how many operations on floats a run of `block` does, and whether it decides anything."
function work_in(stage::Stage, block::Block)::Tuple{Float64,Bool}
    work, decides = 0.0, false
    for (; op, result, args, blocks) in block.items
        work += op === :call ? 10 : result != 0 && stage.values[result].dtype <: Inexact
        for inner in blocks
            inside, has_branch = work_in(stage, inner)
            low, high = stage.values[args[1]].bounds
            work += inside * (op === :if ? 0.5 : low == high < ENDLESS ? Float64(high) : min(Float64(high), 32))
            decides |= has_branch || op === :if
        end
    end
    return work, decides
end

"Stage `loop` from where `frame` is. The result is the path before it and the loop, or `nothing`."
function stage_outermost(tape::Tape, frame::Frame, loop::Loop, counter::Union{Nothing,Counter}, written::IdSet{Any}, growing::Vector{Any})
    refusal = tape.refusal
    try
        while true
            stage = Stage(; tape, written, growing, source=tape.builder.source)
            path = Path(stage, Block(stage.preamble), copy(frame.registers), loop.head)
            staged_loop = stage_rounds!(frame, path, loop, counter)
            stale = filter(segment -> segment.is_read_early && is_written(segment), stage.segments)
            isempty(stale) && return staged_loop.repeats ? (path, staged_loop) : nothing
            foreach(segment -> push!(written, segment.memory), stale)
        end
    catch error
        error isa Union{GiveUp,CannotStage,Throws} || rethrow()
        return nothing
    finally
        tape.refusal = refusal
    end
end

function move_to!(tape::Tape, vector::Vector, place)
    copy_elements!(tape, place, first_place(vector), stored_count(vector))
    setfield!(vector, :ref, place)
end

"Move `vector` to the start of a memory with `room` for more elements."
reserve!(tape::Tape, vector::Vector, room::Int) = move_to!(tape, vector, first_place(new_memory(element_type(vector), stored_count(vector) + room)))

"The round at which `error` says that a nest has stopped, and the number of the check; or `nothing`."
function stopping_point(error)
    found = error isa ProgramError && error.kind === :guard ? match(r"stops at step (-?\d+), for check (\d+)", error.message) : nothing
    return found === nothing ? nothing : (parse(Int, found[1]), parse(Int, found[2]))
end

"Run as many rounds of `loop` as a nest can. Returns how many, or `nothing` if that is not worth it or cannot be done."
function capture!(tape::Tape, frame::Frame, loop::Loop, counter::Union{Nothing,Counter}, left::Int, is_long::Bool)
    homes = IdDict{Any,Any}()
    try
        return capture!(tape, frame, loop, counter, left, is_long, homes)
    finally
        # Julia leaves a vector where it is while it fits, and other arrays may share that memory.
        for (vector, home) in homes
            position_of(home) + stored_count(vector) - 1 <= stored_count(getfield(home, :mem)) && move_to!(tape, vector, home)
        end
    end
end

"The same. `homes` gets the place where each vector lay that has been given room to grow."
function capture!(tape::Tape, frame::Frame, loop::Loop, counter::Union{Nothing,Counter}, left::Int, is_long::Bool, homes::IdDict{Any,Any})
    written, growing, room, limit, vectorises = IdSet{Any}(), Any[], max(left, 1024), counter === nothing ? ENDLESS : left, true
    prepared = 0
    while true
        outcome = stage_outermost(tape, frame, loop, counter, written, growing)
        if length(growing) > prepared
            foreach(vector -> (get!(homes, vector, first_place(vector)); reserve!(tape, vector, room)), growing)
            prepared = length(growing)
            continue
        end
        outcome === nothing && return nothing
        path, staged = outcome
        any(home -> stored_count(getfield(home, :mem)) > 0 && haskey(path.stage.segment_of, getfield(home, :mem)), values(homes)) && return nothing
        work, decides = work_in(path.stage, staged.block)
        is_wide = path.stage.widest >= WIDE_ARRAY && left <= MAX_WIDE_ROUNDS
        (!is_wide && (is_long || work * left >= LONG_TRACE)) || (tape.replayed && decides && !is_wide) || return nothing
        size = Ref(0)
        foreach_item(_ -> size[] += 1, staged.block)
        size[] <= max(LARGE_BODY, ITEMS_PER_ROUND * left) || return nothing
        try
            return run_rounds!(tape, frame, loop, path, staged, staged.counter === nothing && limit == left ? ENDLESS : limit, vectorises)
        catch error
            point = stopping_point(error)
            point === nothing && (error isa ProgramError && error.kind in (:guard, :index) ? (return nothing) : rethrow())
            step, check = point
            if check == IS_FULL
                room, prepared = 4 * room, 0
            elseif check == IS_ALIASED
                vectorises = false
            else
                0 < step < limit || return nothing
                limit, left = step, step + 1
            end
        end
    end
end

"Add the segments that the code has made and that `x` holds; with `or_may`, also those that its variables may hold."
function add_escaping!(found::Vector{Segment}, stage::Stage, x, or_may::Bool)::Vector{Segment}
    if x isa Union{Segment,Start}
        x isa Start ? x.segment.is_fresh && push!(found, x.segment) : or_may && append!(found, filter(s -> s.is_fresh && pool_of(s) === pool_of(x), stage.segments))
    elseif x isa Memory
        segment = get(stage.segment_of, x, nothing)
        segment !== nothing && segment.is_fresh && push!(found, segment)
    elseif x isa Aggregate || !(x isa Shadow || isbits(x) || (ismutable(x) && !haskey(stage.births, x)))
        # The fields that an object was made with cannot lead back to it.
        for part in fields_of(x)
            add_escaping!(found, stage, part, or_may)
        end
    end
    return found
end

"The outputs of a nest that has run, and the memories and arrays that have been given their values."
struct Aftermath
    linker::Linker
    outputs::Vector{Node}
    "For each fresh segment, the output that says where the code has put it last."
    starts::IdDict{Segment,Node}
    memories::Dict{Tuple{Int,Int},Any}
    arrays::Vector{Any}
end

function run_rounds!(tape::Tape, frame::Frame, loop::Loop, path::Path, staged::StagedLoop, limit::Int, vectorises::Bool)
    stage, (; head, exits, counter) = path.stage, staged
    add_loop!(path, staged, :steps, limit)
    is_finished = counter !== nothing && limit == counter.count
    ends = counter === nothing && limit == ENDLESS ? exits : [exits; head]
    isempty(ends) && return nothing
    # The first output is a flag that stays false, as in Python's nests.
    wanted, kept = Variable[new_variable(Bool)], filter(s -> !s.is_fresh && is_written(s), stage.segments)
    store!(path, wanted[1], false)
    foreach(meeting -> append!(wanted, meeting.variables), ends)
    for meeting in ends, template in meeting.templates
        add_escaping!(kept, stage, template, true)
    end
    fresh, count = filter(segment -> segment.is_fresh, unique!(kept)), length(wanted)
    foreach(segment -> store!(path, last(push!(wanted, new_variable(Int64))), Start(segment)), fresh)
    length(ends) > 1 && push!(wanted, staged.tag)
    constants = IdSet{Any}(keys(stage.imported))
    l = Linker(; stage, vectorises, steady=filter!(in(constants), get!(tape.session.steady, (loop, frame.target), constants)))
    outputs = nest_outputs(tape, linked(l, path.block, wanted, kept), l.inputs)
    after = Aftermath(l, outputs, IdDict{Segment,Node}(zip(fresh, outputs[count+1:end])), Dict{Tuple{Int,Int},Any}(), copy(stage.frozen))
    number = length(ends) > 1 ? decided(tape, value_of(outputs[length(wanted)], true))::Int : 1
    meeting = ends[number == 0 ? end : number]
    # A memory that the code has made and that is held as it is stands for itself.
    own = foldl((found, i) -> add_escaping!(found, stage, meeting.templates[i], false), eachindex(meeting.templates); init=Segment[])
    foreach(segment -> memory_after(after, segment, last_start(after, segment), true), [filter(s -> !s.is_fresh, kept); own])
    first = sum(other -> length(other.variables), ends[1:findfirst(m -> m === meeting, ends)-1]; init=1)
    numbers = Any[value_of(after.outputs[first+i], true) for i in eachindex(meeting.variables)]
    values = Any[value_after(after, filled!(template, numbers)) for template in meeting.templates]
    for (number, value) in zip(meeting.places, values[length(meeting.registers)+1:end])
        (; owner, position) = stage.places[number]
        value === UNSET ? nothing : owner isa GlobalRef ? write_global!(tape, owner, value) :
        owner isa Memory ? set_element!(tape, owner, position, value) : set_field!(tape, owner, position, value)
    end
    resume!(frame, meeting, values)
    tape.nests += 1
    meeting === head && counter !== nothing || return meeting === head ? limit : loop.head <= meeting.pc <= loop.last ? 1 : SOME_ROUNDS
    next = counter.first + limit * counter.stride
    is_finished ? (frame.pc = loop.last + 1) : (frame.registers[(frame.target.body::Body).steps[loop.latch].slot] = (next, next))
    return limit
end

function resume!(frame::Frame, meeting::Meeting, values::Vector{Any})
    if meeting.pc == RETURNED
        # Any `return` will do, with its operand replaced.
        steps = (frame.target.body::Body).steps
        frame.pc = findfirst(step -> step.op === :return, steps)::Int
        frame.registers[steps[frame.pc].args[1]] = values[1]
    else
        frame.registers[meeting.registers], frame.pc = values[eachindex(meeting.registers)], meeting.pc
    end
end

"Run `code`, and record it. An output that depends on nothing traced is a constant."
function nest_outputs(tape::Tape, code::Code, inputs::Vector{Node})
    outputs = computed((builder, xs) -> IR.elements_of(emit(builder, :nest, xs, Any[code])), inputs)
    # A nest whose outputs nothing uses would be dropped, with its checks.
    is_live(outputs[1]) && any(i -> i.op === :check, IR.flattened(code.body)) && guard_against(operand_on(tape, outputs[1]))
    depends = first(dependence(code, Bool[is_live(node) for node in inputs], !tape.replayed))
    is_varied = first(dependence(code, Bool[has_gradient(node) for node in inputs], true))
    for (i, node) in enumerate(outputs)
        array = length(inputs) + i
        i > 1 && is_live(node) || continue
        if !depends[array]
            # Ties are looked for only in what is used.
            tape.replayed || guard!(tape, node)
            outputs[i] = constant(node.value, node.type.shape)
        elseif holds_floats(node) && !is_varied[array] && any(has_gradient, inputs)
            outputs[i] = node_on(tape, stop_gradient(operand_on(tape, node)), node.value)
        end
    end
    return outputs
end

function last_start(after::Aftermath, segment::Segment)::Int
    starts = starts_in(after.linker.pools[pool_of(segment)], segment)
    return length(starts) == 1 ? starts[1] : decided(after.linker.stage.tape, value_of(after.starts[segment], true))
end

"The memory that lies at `start` in the pool of `segment`, with the values that the nest has left in it."
function memory_after(after::Aftermath, segment::Segment, start::Int, is_own::Bool=false)
    l, tape = after.linker, after.linker.stage.tape
    pool = l.pools[pool_of(segment)]
    key = (pool.arrays[1], start)
    haskey(after.memories, key) && return after.memories[key]
    is_own && stored_count(segment.memory) == 0 && return segment.memory
    owner, starts = pool.starts[findfirst(pair -> start in pair.second && stored_count(pair.first.memory) > 0, pool.starts)::Int]
    T, count = element_type(owner.memory), stored_count(owner.memory)
    memory = after.memories[key] = is_own || length(starts) == 1 ? owner.memory : new_memory(T, count)
    owner.is_fresh || is_written(owner) || return memory
    columns = Memory[is_dtype(T) ? memory : new_memory(dtype, count) for dtype in columns_of(T)]
    for (column, array) in zip(columns, pool.arrays)
        node = after.outputs[array-length(l.inputs)]
        copy_numbers!(first_place(column), Core.memoryrefnew(first_place(node.value), start + 1, true), count)
        shade_window!(tape, first_place(column), is_live(node) ? Primitives.slice(operand_on(tape, node), [start], [1], [count]) : nothing, count)
    end
    for i in 1:(is_dtype(T) ? 0 : count)
        set_element!(tape, memory, i, from_numbers!(tape, T, Any[element(tape, column, i) for column in columns]))
    end
    return memory
end

"The value that `x`, a template whose holes are filled, stands for."
function value_after(after::Aftermath, x)
    tape = after.linker.stage.tape
    x isa Aggregate && x.value === UNSET || return x
    if x.type <: Memory
        count, start, segment = decided(tape, x.fields[1]), x.fields[2], x.fields[3]
        start = start isa Start ? last_start(after, start.segment) : decided(tape, start)
        count == 0 && return Core.memorynew(x.type, 0)
        return memory_after(after, segment, start)
    end
    parts = Any[value_after(after, part) for part in x.fields]
    x.type <: Enum && return Core.bitcast(x.type, decided(tape, parts[1]))
    x.type <: MemoryRef && return Core.memoryrefnew(first_place(parts[2]), decided(tape, parts[1]), false)
    x.type <: Array || return build(tape, x.type, defined_fields(parts))
    size = decided(tape, parts[2])
    for array in after.arrays
        getfield(array, :ref) === parts[1] && getfield(array, :size) === size && return array
    end
    return last(push!(after.arrays, new_struct(x.type, Any[parts[1], size])))
end
