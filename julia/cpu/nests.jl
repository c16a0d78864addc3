# Running a nest, and the two sweeps of its gradient.
#
# When the stack passes its budget, the forward sweep pauses between two steps, leaves a checkpoint and
# starts the stack anew. The reverse sweep pauses when it has emptied the stack, which is then filled again
# from the checkpoint before.

"The bytes that the stacks of a program may hold together, and that each may hold whatever the others do."
const STACK_BUDGET, LEAST_STACK = Ref(256 << 20), Ref(16 << 20)

"Code that is ready to run on arrays in the arena."
struct Native
    run::Function
    machine::Machine
    "Of all its arrays; `inputs` of them are never written."
    views::Vector{View}
    inputs::Int
    "For each call, the arrays that it takes."
    calls::Vector{Ints}
end

function Native(code::Code, inputs::Vector{View})
    run, g = nest_function(code)
    views = [inputs; View[new_array(type.dtype, type.shape) for type::ArrayType in [code.outputs; code.locals]]]
    for (; program, arrays) in g.calls
        count = length(input_ids(program))
        push!(g.machine.calls, InnerPlan(executable_form(program), views[arrays[1:count]], views[arrays[count+1:end]]))
    end
    return Native(run, g.machine, views, length(inputs), Ints[call.arrays for call in g.calls])
end

own_arrays(native::Native) = native.inputs+1:length(native.views)

"The addresses of its arrays, of which its own are cleared."
function cleared_table(native::Native, bases::Vector{Address})
    table = Address[address(bases, view) for view in native.views]
    foreach(a -> Libc.memset(table[a], 0, byte_count(native.views[a])), own_arrays(native))
    native.machine.is_resuming = false
    return table
end

"Run it until it ends or pauses, and say whether it has paused."
function resume!(native::Native, table::Vector{Address}, bases::Vector{Address}, scratch::Address)::Bool
    (; machine) = native
    machine.scratch = scratch
    empty!(machine.tables)
    for (call, arrays) in zip(machine.calls, native.calls)
        push!(machine.tables, Address[address(bases, call.arena); C_NULL; table[arrays]])
    end
    words = machine.words
    return machine.is_resuming = GC.@preserve table words invokelatest(native.run, Address(pointer(table)), Address(pointer(words)), machine)::Bool
end

"The state of a forward sweep between two steps, and the height of the stack at which it paused next."
mutable struct Checkpoint
    const words::Vector{UInt64}
    "Its own arrays, one after another. It is null at the start, where they are zeros."
    memory::Address
    ceiling::Int
end

"What a forward sweep has left for its reverse sweep, besides the stack in its machine."
mutable struct Recording
    const forward::Native
    const checkpoints::Vector{Checkpoint}
    "The bytes of stack that count against the budget."
    held::Int
end

"The bytes in the stacks of all recordings, and the memory of one that has been used, since fresh pages are slow to fill."
const HELD_BYTES, SPARE_STACK = Ref(0), Machine()

Recording(forward::Native) = finalizer(forget!, Recording(forward, Checkpoint[], 0))

function move_stack!(to::Machine, from::Machine)
    to.stack, to.capacity, to.top = from.stack, from.capacity, from.top
    from.stack, from.capacity, from.top = C_NULL, 0, 0
end

function forget!(recording::Recording)
    foreach(checkpoint -> Libc.free(checkpoint.memory), recording.checkpoints)
    empty!(recording.checkpoints)
    Libc.free(recording.forward.machine.stack)
    move_stack!(Machine(), recording.forward.machine)
    HELD_BYTES[] -= recording.held
    recording.held = 0
end

padded_bytes(view::View) = round_up(byte_count(view), CACHE_LINE)
state_bytes(native::Native) = sum(a -> padded_bytes(native.views[a]), own_arrays(native); init=CACHE_LINE)

"The inputs in `table`, and then the sweep's own arrays in the memory of a checkpoint."
function table_in!(checkpoint::Checkpoint, native::Native, table::Vector{Address})
    checkpoint.memory == C_NULL && (checkpoint.memory = Libc.calloc(state_bytes(native), 1))
    checkpoint.memory == C_NULL && throw(OutOfMemoryError())
    moved, at = resize!(copy(table), length(native.views)), checkpoint.memory
    for a in own_arrays(native)
        moved[a], at = at, at + padded_bytes(native.views[a])
    end
    return moved
end

struct RunNest <: Function
    native::Native
    recording::Union{Nothing,Recording}
end

function ((; native, recording)::RunNest)(bases::Vector{Address}, scratch::Address)
    machine, table = native.machine, cleared_table(native, bases)
    if recording !== nothing
        forget!(recording)
        move_stack!(machine, SPARE_STACK)
        push!(recording.checkpoints, Checkpoint(UInt64[], C_NULL, max(STACK_BUDGET[] - HELD_BYTES[], LEAST_STACK[]) ÷ 8))
        machine.ceiling = only(recording.checkpoints).ceiling
    end
    machine.top = 0
    machine.stack == C_NULL && recording !== nothing && grow_stack!(machine, 0)
    while resume!(native, table, bases, scratch)
        (; checkpoints) = recording::Recording
        # Once the checkpoints outweigh the stack, that grows with them, and both go as the root of the steps.
        machine.top, machine.ceiling = 0, max(machine.ceiling, length(checkpoints) * state_bytes(native) ÷ 8)
        copies = table_in!(last(push!(checkpoints, Checkpoint(copy(machine.words), C_NULL, machine.ceiling))), native, table)
        foreach(a -> unsafe_copyto!(copies[a], table[a], byte_count(native.views[a])), own_arrays(native))
    end
    recording === nothing || (HELD_BYTES[] += recording.held = 8 * machine.top)
end

struct RunNestPullback <: Function
    native::Native
    recording::Recording
end

function ((; native, recording)::RunNestPullback)(bases::Vector{Address}, scratch::Address)
    (; forward, checkpoints), table = recording, cleared_table(native, bases)
    while true
        Libc.free(pop!(checkpoints).memory)
        native.machine.floor = isempty(checkpoints) ? -1 : 0
        move_stack!(native.machine, forward.machine)
        try
            resume!(native, table, bases, scratch) || break
        finally
            move_stack!(forward.machine, native.machine)
        end
        (; words, ceiling) = checkpoint = last(checkpoints)
        copyto!(forward.machine.words, words)
        forward.machine.is_resuming, forward.machine.ceiling = !isempty(words), ceiling
        resume!(forward, table_in!(checkpoint, forward, table), bases, scratch)
    end
    SPARE_STACK.stack == C_NULL && move_stack!(SPARE_STACK, forward.machine)
    forget!(recording)
end

function add_sweep!(lowering::Lowering, run::Function, native::Native, reads::Vector{View}, others::Vector{InnerPlan}=InnerPlan[])
    control!(lowering, run, [native.machine.calls; others], reads, native.views[own_arrays(native)])
end

outputs_in(native::Native, code::Code) = Any[native.views[native.inputs+i] for i in eachindex(code.outputs)]

"The position of the `nest` whose gradient a `nest_pullback` is, if it can leave its stack for that; or 0."
function recorded_by(program::Program, position::Int)
    (; statements), pullback = program, program.statements[position]
    is_pair(nest::Statement, other::Statement) =
        nest.op === :nest && other.op === :nest_pullback && same_code(nest.params[1], other.params[1]) && nest.args == other.args[eachindex(nest.args)]
    found = findfirst(nest -> is_pair(nest, pullback), statements[1:position])
    # A call out of the plan may run the same plan again.
    found === nothing || contains_statement(s -> s.op === :opaque, program) ? 0 :
    findfirst(other -> is_pair(statements[found], other), statements) == position ? found : 0
end

"A forward sweep on `inputs`, for the `nest_pullback` with these parameters."
function record!(lowering::Lowering, inputs::Vector{View}, params::Vector{Any})
    forward = Native(params[2]::Code, inputs)
    recording = Recording(forward)
    add_sweep!(lowering, RunNest(forward, recording), forward, inputs)
    return recording
end

lowers_control(:nest) do lowering, _, operands, params
    (; program, position), code, inputs = lowering, params[1]::Code, View[dense(lowering, x) for x in operands]
    for (later, statement) in enumerate(program.statements)
        statement.op === :nest_pullback && statement.args[eachindex(operands) ∩ eachindex(statement.args)] == current(lowering).args || continue
        recorded_by(program, later) == position || continue
        return outputs_in((lowering.recordings[later] = record!(lowering, inputs, statement.params)).forward, code)
    end
    @expect !uses_stack(code.body) "only the sweeps of a gradient have a stack"
    native = Native(simplified(code), inputs)
    add_sweep!(lowering, RunNest(native, nothing), native, inputs)
    outputs_in(native, code)
end

lowers_control(:nest_pullback) do lowering, _, operands, params
    backward, inputs = params[3]::Code, View[dense(lowering, x) for x in operands]
    given = inputs[eachindex((params[1]::Code).inputs)]
    (; forward) = recording = get(() -> record!(lowering, given, params), lowering.recordings, lowering.position)::Recording
    native = Native(backward, inputs)
    add_sweep!(lowering, RunNestPullback(native, recording), native, inputs, forward.machine.calls)
    outputs_in(native, backward)
end
