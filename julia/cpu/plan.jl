const PlannedStep = Union{TiledLoop,ParallelLoop,Routine,Control}

"A program made ready to run on inputs with particular strides. Its buffers have fixed places."
struct Plan
    steps::Vector{PlannedStep}
    constants::Vector{UInt64}
    arena_bytes::Int
end

"Plan an optimised `program` whose input arrays have the given `strides`, in bytes."
function Plan(program::Program, strides::Vector{Ints})
    for statement in program.statements, type in (statement.op === :input ? leaf_types(statement.type) : ())
        @expect type.device === :cpu "the CPU executor was given an array on $(type.device)"
    end
    lowering = lower(program, strides)
    scheduled = Union{Tuple{Ints,Dataflow},Routine,Control}[]
    for (position, step) in enumerate(fuse(lowering.steps))
        check_interrupt()
        item = step isa Loop ? (step.shape, dataflow(step, position)) : step
        for buffer in buffers_of(item)
            buffer.initial === nothing || push!(scheduled, take_initial_fill!(buffer))
        end
        push!(scheduled, item)
    end
    arena_bytes = place_buffers!(scheduled)
    steps = PlannedStep[item isa Step ? item : parallelise(TiledLoop(item...), item...) for item in scheduled]
    return Plan(steps, lowering.constants, arena_bytes)
end

function buffers_of((_, flow)::Tuple{Ints,Dataflow})
    buffers = Buffer[view.buffer for view in flow.loads]
    return append!(buffers, (assignment.output.buffer for (_, assignment) in flow.stores))
end

function buffers_of(step::Union{Routine,Control})
    buffers = Buffer[]
    each_access((view, _) -> push!(buffers, view.buffer), step)
    return buffers
end

function take_initial_fill!(buffer::Buffer)
    value::View, buffer.initial = buffer.initial, nothing
    shape = [buffer.bytes ÷ item_size(value.dtype)]
    source, target = broadcast_view(value, shape), View(buffer, value.dtype, 0, shape, [item_size(value.dtype)])
    store = (1, Assignment(:copy, [source], target, :set))
    return shape, Dataflow([Node(:load, value.dtype, (0, 0, 0))], [source], [store])
end

"For each array of an optimised program's output, whether it is a symbolic zero and has no memory."
function zero_outputs(program::Program)
    zeros = Bool[]
    function visit(id::Int, type::IRType)
        if id != ZERO && program.statements[id].op === :tuple
            foreach(visit, program.statements[id].args, (type::TupleType).elements)
        else
            append!(zeros, fill(id == ZERO, length(leaf_types(type))))
        end
    end
    visit(program.output, program.output_type)
    return zeros
end

"""
Run `plan`. After its first two entries, which are filled in here, `bases` holds the addresses of
the input arrays and then of the outputs, which are dense and do not include symbolic zeros.
"""
function execute!(plan::Plan, bases::Vector{Address})
    @lock WORKSPACE.lock begin
        scratch = ensure_size!(WORKSPACE, SCRATCH_BYTES + plan.arena_bytes)
        bases[ARENA] = scratch + SCRATCH_BYTES
        WORKSPACE.bases, WORKSPACE.world = bases, Base.get_world_counter()
        run_steps(plan, bases, scratch)
        count_kernel_worlds!(WORKSPACE)
    end
    return nothing
end

function run_steps(plan::Plan, bases::Vector{Address}, scratch::Address)
    bases[CONSTANTS] = pointer(plan.constants)
    isempty(plan.steps) && check_interrupt()
    GC.@preserve plan for step in plan.steps
        check_interrupt()
        step isa Routine ? run_routine(step, bases) :
        step isa Control ? step.run(bases, scratch) : run_loop(step, bases, scratch)
    end
    return nothing
end
