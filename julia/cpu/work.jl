# A count of a plan's work, by which its growth can be checked without a clock.

"About how many elements a run writes. A `while_loop` counts for one step, with what that saves."
elements_written(plan::Plan)::Int = sum(elements_written, plan.steps; init=0)

elements_written((; geometry)::TiledLoop) = prod(geometry.outer) * geometry.rows * geometry.columns
elements_written(parallel::ParallelLoop) = elements_written(parallel.loop)
elements_written(block::ScalarRun) = length(block.instructions)
elements_written(fill::Fill) = fill.words

function elements_written((; func, inputs, output)::Routine)
    func isa MoveRows && return element_count(first(inputs)) * func.width
    return output === nothing ? 0 : element_count(output)
end

function elements_written((; run, writes)::Control)
    run isa RunScan && return run.steps * elements_written(run.body.plan)
    run isa RunChunks && return run.count * elements_written(run.body)
    run isa RunWhile && return elements_written(run.body.plan)
    run isa RunWhilePullback || return sum(element_count, writes; init=0)
    return elements_written(run.forward.body.plan) + elements_written(run.backward.plan) + run.frame_bytes ÷ 8
end
