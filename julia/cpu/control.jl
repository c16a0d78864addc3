# Control flow. Each program inside a statement gets a plan of its own, which runs in a piece of
# the enclosing plan's arena. A loop's carries alternate between two sets of buffers.

"A plan inside another, and the views that its inputs and then its outputs start at."
struct InnerPlan
    plan::Plan
    arena::View
    views::Vector{View}
    inputs::Int
end

function InnerPlan(program::Program, inputs::Vector{View}, outputs::Vector{View})
    plan = Plan(program, Ints[view.strides for view in inputs])
    return InnerPlan(plan, new_array(UInt8, [plan.arena_bytes]), [inputs; outputs], length(inputs))
end

function inner_bases(inner::InnerPlan, bases::Vector{Address})
    return Address[address(bases, inner.arena); C_NULL; Address[address(bases, view) for view in inner.views]]
end

"Make the first `count` outputs of a run the inputs of the next, from the input after `skipped` on."
@inline function swap_carries!(table::Vector{Address}, inner::InnerPlan, count::Int, skipped::Int=0)
    for i in CONSTANTS+1:CONSTANTS+count
        table[skipped+i], table[inner.inputs+i] = table[inner.inputs+i], table[skipped+i]
    end
end

arrays_like(views::Vector{View}) = View[new_array(view.dtype, view.shape) for view in views]
arrays_of(type::TupleType) = View[new_array(t.dtype, t.shape) for t::ArrayType in type.elements]

function control!(lowering::Lowering, run::Function, plans::Vector{InnerPlan}, reads::Vector{View}, writes::Vector{View})
    push!(lowering.steps, Control(run, reads, [writes; View[inner.arena for inner in plans]]))
end

function lowers_control(f::Function, op::Symbol)
    lowers(op) do lowering, type, arguments...
        f(lowering, type, View[x for x in Any[arguments...] if x isa View], current(lowering).params)
    end
end

struct RunScan <: Function
    body::InnerPlan
    carries::Int
    steps::Int
    "How far each of the body's views moves from one step to the next."
    advances::Ints
end

function ((; body, carries, steps, advances)::RunScan)(bases::Vector{Address}, scratch::Address)
    table = inner_bases(body, bases)
    for _ in 1:steps
        run_steps(body.plan, table, scratch)
        swap_carries!(table, body, carries)
        for (i, advance) in enumerate(advances)
            table[CONSTANTS+i] += advance
        end
    end
end

lowers_control(:scan) do lowering, type, operands, params
    p = ScanParams(params)
    starts = View[copy_of(lowering, x) for x in operands[1:p.carries]]
    spares, stacked = arrays_like(starts), arrays_of(type)[p.carries+1:end]
    inputs = [starts; operands[p.carries+1:end]]
    views = [inputs; spares; stacked]
    advances = zeros(Int, length(views))
    for i in [p.carries+1:p.carries+p.sequences; length(inputs)+p.carries+1:length(views)]
        (; shape, strides) = views[i]
        advances[i] = p.backwards ? -strides[1] : strides[1]
        views[i] = restride(views[i], shape[2:end], strides[2:end], p.backwards ? (p.steps - 1) * strides[1] : 0)
    end
    body = InnerPlan(p.body, views[eachindex(inputs)], views[length(inputs)+1:end])
    control!(lowering, RunScan(body, p.carries, p.steps, advances), [body], inputs, [starts; spares; stacked])
    Any[iseven(p.steps) ? starts : spares; stacked]
end

struct RunCond <: Function
    chosen::View
    branches::Vector{InnerPlan}
end

function ((; chosen, branches)::RunCond)(bases::Vector{Address}, scratch::Address)
    branch = branches[load(Bool, address(bases, chosen)) ? 1 : 2]
    run_steps(branch.plan, inner_bases(branch, bases), scratch)
end

lowers_control(:cond) do lowering, type, operands, params
    results = arrays_of(type)
    branches = InnerPlan[InnerPlan(branch, operands[2:end], results) for branch in params]
    control!(lowering, RunCond(operands[1], branches), branches, operands, results)
    Any[results...]
end

struct RunWhile <: Function
    test::InnerPlan
    body::InnerPlan
    carries::Int
end

"Whether the test holds for the carries that are the inputs in `body_table`."
@inline function goes_on((; test, carries)::RunWhile, table::Vector{Address}, body_table::Vector{Address}, scratch::Address)
    copyto!(table, CONSTANTS + 1, body_table, CONSTANTS + 1, carries)
    run_steps(test.plan, table, scratch)
    return load(Bool, last(table))
end

"Leave the carries, which `table` has as inputs after `skipped`, in the buffers that they started in."
function return_carries(table::Vector{Address}, inner::InnerPlan, bases::Vector{Address}, count::Int, skipped::Int=0)
    for i in skipped+1:skipped+count
        to, from = address(bases, inner.views[i]), table[CONSTANTS+i]
        to == from || unsafe_copyto!(to, from, byte_count(inner.views[i]))
    end
end

function (loop::RunWhile)(bases::Vector{Address}, scratch::Address)
    (; test, body, carries) = loop
    test_table, table = inner_bases(test, bases), inner_bases(body, bases)
    while goes_on(loop, test_table, table, scratch)
        run_steps(body.plan, table, scratch)
        swap_carries!(table, body, carries)
    end
    return_carries(table, body, bases, carries)
end

"A loop on copies of its carries, and the buffers that it writes."
function plan_while(lowering::Lowering, operands::Vector{View}, test::Program, body::Program)
    carries = carry_count(body)
    starts = View[copy_of(lowering, x) for x in operands[1:carries]]
    inputs, spares, verdict = [starts; operands[carries+1:end]], arrays_like(starts), new_array(Bool, Int[])
    return RunWhile(InnerPlan(test, inputs, [verdict]), InnerPlan(body, inputs, spares), carries), [starts; spares; verdict]
end

lowers_control(:while_loop) do lowering, _, operands, params
    loop, writes = plan_while(lowering, operands, params[1], params[2])
    control!(lowering, loop, [loop.test, loop.body], loop.body.views[eachindex(operands)], writes)
    Any[writes[1:loop.carries]...]
end

struct RunWhilePullback <: Function
    forward::RunWhile
    backward::InnerPlan
end

function ((; forward, backward)::RunWhilePullback)(bases::Vector{Address}, scratch::Address)
    (; test, body, carries) = forward
    test_table, table = inner_bases(test, bases), inner_bases(body, bases)
    sizes = Int[byte_count(view) for view in body.views[1:carries]]
    stack, steps, top = UInt8[], 0, 0
    while goes_on(forward, test_table, table, scratch)
        for (i, size) in enumerate(sizes)
            top + size <= length(stack) || resize!(stack, 2 * (top + size))
            GC.@preserve stack unsafe_copyto!(pointer(stack) + top, table[CONSTANTS+i], size)
            top += (size + 15) & ~15
        end
        run_steps(body.plan, table, scratch)
        swap_carries!(table, body, carries)
        steps += 1
    end
    table, cotangents = inner_bases(backward, bases), backward.inputs - body.inputs
    GC.@preserve stack for _ in 1:steps
        for i in reverse(eachindex(sizes))
            table[CONSTANTS+i] = pointer(stack) + (top -= (sizes[i] + 15) & ~15)
        end
        run_steps(backward.plan, table, scratch)
        swap_carries!(table, backward, cotangents, body.inputs)
    end
    return_carries(table, backward, bases, cotangents, body.inputs)
end

lowers_control(:while_pullback) do lowering, _, operands, params
    count = length(operands) - length(params[4]::Ints)
    forward, writes = plan_while(lowering, operands[1:count], params[1], params[2])
    cotangents = View[copy_of(lowering, x) for x in operands[count+1:end]]
    inputs, spares = [forward.body.views[1:count]; cotangents], arrays_like(cotangents)
    backward = InnerPlan(params[3], inputs, spares)
    plans = [forward.test, forward.body, backward]
    control!(lowering, RunWhilePullback(forward, backward), plans, inputs, [writes; cotangents; spares])
    Any[cotangents...]
end
