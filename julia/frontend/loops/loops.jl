# Staging a loop. A round is staged again and again, each time with more holes at its head, until it changes nothing else.

"So many rounds are written out, if the conditions are known; and so many if a loop needs its counter as a constant."
const UNROLLED_ROUNDS, MAX_UNROLLED_ROUNDS = 4, 128

"What is left of a `for` over a range of integers: the next value, the stride, and how many there are."
struct Counter
    first::Any
    stride::Int
    count::Any
end

"The `Counter` of `loop`, at its head, or `nothing` if it has none."
function counter_of(context::Context, body::Body, loop::Loop, registers::Vector{Any})::Union{Nothing,Counter}
    loop.latch == 0 && return nothing
    latch = body.steps[loop.latch]
    range = registers[latch.args[2]]
    T = type_of(range)
    T === UnitRange{Int} || T === Base.OneTo{Int} || T === StepRange{Int,Int} || return nothing
    first, stop, stride = field(context, registers[latch.slot], 1), field(context, range, fieldcount(T)), T <: StepRange ? field(context, range, 2) : 1
    context isa Tape && ((first, stop, stride) = (decided(context, first), decided(context, stop), decided(context, stride)))
    stride isa Int || return nothing
    first isa Int && stop isa Int && return Counter(first, stride, (stop - first) ÷ stride + 1)
    span = stride > 0 ? integer!(context, :subtract, stop, first) : integer!(context, :subtract, first, stop)
    return Counter(first, stride, integer!(context, :add, abs(stride) == 1 ? span : integer!(context, :floor_divide, span, abs(stride)), 1))
end

"A loop that has been staged. A run ends at the `head` after its last round, or by the one of its `exits` that `tag` numbers."
struct StagedLoop
    head::Meeting
    exits::Vector{Meeting}
    tag::Variable
    counter::Union{Nothing,Counter}
    "The counter's value in each round, the variable that ends the loop early, and its block."
    round::Staged
    stop::Union{Nothing,Variable}
    block::Block
    repeats::Bool
end

"Stage `loop`, at whose head `path` is, and store the first values of its variables. The loop itself is not added."
function stage_rounds!(frame::Frame, path::Path, loop::Loop, counter::Union{Nothing,Counter})
    body, stage = frame.target.body::Body, path.stage
    live = copy(live_at(body, loop.head))
    # A value that only the last round leaves behind needs an exit of its own.
    issubset(live_at(body, loop.last + 1), live) || (counter = nothing)
    counter === nothing || delete!(live, body.steps[loop.latch].slot)
    head = Meeting(path, live, path.block)
    while true
        give_variables!(head, true)
        inner = take_over!(Path(stage, Block(path.block), copy(path.registers), loop.head), head)
        block = inner.block
        round = new_value!(stage, block, Int64, Bounds((0, counter === nothing ? typemax(Int) : max(bounds_of(counter.count)[2] - 1, 0))))
        counter === nothing || set_counter!(inner, body, loop, counter, round)
        leaving, repeating, has_changed = Path[], Path[], false
        for way in stage_steps!(frame, [inner], loop, counter !== nothing)
            change = way.pc == (counter === nothing ? loop.head : loop.latch) ? take_in!(head, way) : nothing
            push!(change === nothing ? leaving : repeating, way)
            has_changed |= change === true
        end
        has_changed && continue
        foreach(straighten!, [leaving; repeating])
        foreach(way -> hand_over!(way, head), repeating)
        exits, tag, stop = exits_of(body, leaving, path.block), new_variable(Int64), isempty(leaving) ? nothing : new_variable(Bool)
        for (number, exit) in enumerate(exits)
            give_variables!(exit)
            foreach(way -> (hand_over!(way, exit); store!(way, tag, number); store!(way, stop, true)), exit.paths)
        end
        return StagedLoop(head, exits, tag, counter, round, stop, block, !isempty(repeating))
    end
end

function set_counter!(path::Path, body::Body, loop::Loop, (; first, stride)::Counter, round)
    value = integer!(path, :add, first, integer!(path, :multiply, round, stride))
    path.registers[body.steps[loop.latch].slot] = tuple_of(path, Any[value, value])
end

function exits_of(body::Body, leaving::Vector{Path}, home::Block)
    exits = Meeting[]
    for pc in sort!(unique!(Int[way.pc for way in leaving]))
        append!(exits, meetings_of(_ -> home, filter(way -> way.pc == pc, leaving), pc == RETURNED ? BitSet(1) : live_at(body, pc)))
    end
    return exits
end

"Add a staged loop to `path`, as the instruction `op` with at most `count` rounds."
function add_loop!(path::Path, loop::StagedLoop, op::Symbol, count)
    hand_over!(path, loop.head)
    loop.stop === nothing || (store!(path, loop.tag, 0); store!(path, loop.stop, false))
    add_item!(path, op, [staged(path, count).id], loop.stop, nothing, Any[loop.block]; result=loop.round.id)
end

"More rounds than any run takes."
const ENDLESS = typemax(Int) >> 1

"The paths that come of `path`, at the head of a `loop` inside the one that is captured."
function stage_loop!(frame::Frame, path::Path, loop::Loop)::Vector{Path}
    body, stage, left = frame.target.body::Body, path.stage, Path[]
    for rounds in 0:MAX_UNROLLED_ROUNDS
        counter = counter_of(path, body, loop, path.registers)
        is_known = counter !== nothing && counter.count isa Int
        is_due = is_known ? rounds == 0 && counter.count > UNROLLED_ROUNDS : counter !== nothing || rounds == UNROLLED_ROUNDS || !isempty(left)
        if is_due || rounds == MAX_UNROLLED_ROUNDS
            omissions, wanted = stage.omissions, stage.wanted_constants
            staged_loop = stage_rounds!(frame, path, loop, counter)
            can_unroll = rounds < MAX_UNROLLED_ROUNDS && (is_known ? counter.count <= MAX_UNROLLED_ROUNDS : counter === nothing && isempty(left))
            is_lacking = stage.wanted_constants > wanted || !staged_loop.repeats
            can_unroll && is_lacking || return append!(left, leave_loop!(path, loop, staged_loop))
            stage.omissions, stage.wanted_constants = omissions, wanted
        end
        ways = stage_steps!(frame, [path], loop)
        append!(left, filter(way -> way.pc != loop.head, ways))
        again = joined!(filter!(way -> way.pc == loop.head, ways), live_at(body, loop.head))
        length(again) == 1 || return append!(left, again)
        path = again[1]
    end
    return left
end

"Add a `staged` loop to `path`, and return a path for each way in which it ends."
function leave_loop!(path::Path, loop::Loop, staged::StagedLoop)
    (; head, exits, counter) = staged
    add_loop!(path, staged, :for, counter === nothing ? ENDLESS : counter.count)
    ends, found = counter === nothing || !staged.repeats ? exits : [exits; head], Path[]
    isempty(ends) && (kill!(path); return found)
    tag = length(ends) > 1 ? load!(path, staged.tag) : nothing
    for (number, meeting) in enumerate(ends)
        rest = number < length(ends) ? fork!(path, test!(path, :equal, tag, number)) : path
        meeting.pc == RETURNED && (path.registers = Any[UNSET])
        push!(found, take_over!(path, meeting))
        meeting === head && (path.pc = loop.last + 1)
        path = rest
    end
    return found
end
