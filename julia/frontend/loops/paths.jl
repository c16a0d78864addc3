# Following every way through a method. The path that is furthest behind goes first, so that ways meet where the code does.

"The most steps that one attempt interprets, the most paths that may be apart, and the deepest calls."
const MAX_STAGED_STEPS, MAX_PATHS, MAX_STAGED_DEPTH = 400_000, 32, 120

"How often a method may call itself in a branch. Beyond that the interpreter takes the round."
const MAX_RECURSION = 3

"In place of a step, for a path that has returned. Its value is then in its first register."
const RETURNED = typemax(Int)

"Whether all that follows from `pc` is to make an exception and throw it."
function must_throw(body::Body, pc::Int)
    while (step = body.steps[pc]; !(step.op in (:goto, :branch, :return, :enter)))
        f = step.op === :call ? body.registers[step.args[1]] : nothing
        (f === throw || f === error || f === Base.throw_boundserror) && return true
        pc += 1
    end
    return false
end

"The paths that return from `frame`, which `path` has called."
function stage_call!(path::Path, frame::Frame)::Vector{Path}
    (; calls, source) = stage = path.stage
    length(calls) < MAX_STAGED_DEPTH || throw(GiveUp())
    count(call -> call.first === frame.target && !encloses(path.block, call.second), calls) < MAX_RECURSION || cannot_stage()
    push!(calls, Pair{Any,Block}(frame.target, path.block))
    frame.source, path.registers, path.pc = source, frame.registers, 1
    returned = try
        joined!(stage_steps!(frame, [path], nothing), BitSet(1))
    catch error
        # Paths have parted by now, so it is too late to stop this one alone.
        error isa InterruptException ? rethrow() : throw(GiveUp())
    end
    pop!(calls)
    stage.source = source
    return returned
end

"The value of a call that has to end in one path, which `path` then is."
function interpret(path::Path, call::Vector{Any})
    frame = dispatch(path, call)
    frame isa Frame || return frame
    inner = Path(path, Block(path.block))
    returned = stage_call!(inner, frame)
    length(returned) == 1 && (straighten!(returned[1]); returned[1].block.other === nothing) || cannot_stage()
    returned[1].block.has_moved = true
    append!(path.block.items, returned[1].block.items)
    copy!(path.written, returned[1].written)
    copy!(path.made, returned[1].made)
    return returned[1].registers[1]
end

"Whether a path at `pc` has left a round of `loop`. If the rounds are `counted`, one ends at its latch."
has_left(loop::Loop, pc::Int, counted::Bool) = pc <= loop.head || pc > loop.last || (counted && pc == loop.latch)

"Take `pending` through the method of `frame`, or through one round of `loop` from its head, and return the paths that leave."
function stage_steps!(frame::Frame, pending::Vector{Path}, loop::Union{Nothing,Loop}, counted::Bool=false)::Vector{Path}
    body, finished, is_start = frame.target.body::Body, Path[], loop !== nothing
    while !isempty(pending)
        length(pending) <= MAX_PATHS || throw(GiveUp())
        pc = minimum(path -> path.pc, pending)
        group, moved = filter(path -> path.pc == pc, pending), Path[]
        filter!(path -> path.pc != pc, pending)
        for path in (length(group) == 1 ? group : joined!(group, live_at(body, pc)))
            inner = is_start ? nothing : body.steps[pc].loop
            inner === nothing ? advance!(moved, frame, path, loop) : append!(moved, stage_loop!(frame, path, inner))
        end
        is_start = false
        foreach(path -> push!(path.pc == RETURNED || (loop !== nothing && has_left(loop, path.pc, counted)) ? finished : pending, path), moved)
    end
    return finished
end

"Take `path` to the next jump or label, and add the paths that come of it."
function advance!(moved::Vector{Path}, frame::Frame, path::Path, loop::Union{Nothing,Loop})
    body, stage, depth = frame.target.body::Body, path.stage, length(path.stage.calls)
    straighten!(path)
    try
        while true
            (stage.steps += 1) <= MAX_STAGED_STEPS || throw(GiveUp())
            pc, registers = path.pc, path.registers
            (; op, args) = step = body.steps[pc]
            stage.source = body.is_users ? step.source : frame.source
            if op === :goto
                path.pc = step.jump
                break
            elseif op === :return
                path.registers, path.pc = Any[operand(path, body, registers, args[1])], RETURNED
                break
            elseif op === :branch
                return branch!(moved, body, path, operand(path, body, registers, args[1]), step.jump)
            elseif op === :enter
                # Whatever throws stops the run, so a handler is never needed.
                isempty(args) || cannot_stage()
                stage.catches, registers[step.result] = true, 0
            elseif op === :leave || op === :pop_exception
                # The interpreter has to leave a `try` that it has entered.
                is_outer = depth == 0 && any(token -> token - length(body.slot_names) < (loop::Loop).head, args)
                is_outer && cannot_stage()
            elseif op !== :skip
                value = evaluate(path, frame.target, registers, step)
                value isa Frame || assign!(registers, step, value)
                if value isa Frame
                    returned = stage_call!(path, value)
                    for (i, way) in enumerate(returned)
                        value, way.registers, way.pc = way.registers[1], i == length(returned) ? registers : copy(registers), pc + 1
                        assign!(way.registers, step, value)
                    end
                    length(returned) == 1 || return append!(moved, returned)
                    path = returned[1]
                    straighten!(path)
                end
            end
            path.pc = pc + 1
            body.steps[pc+1].is_label && break
        end
        push!(moved, path)
    catch error
        error isa Union{GiveUp,InterruptException} && rethrow()
        stage.omissions += !(error isa Union{Throws,BoundsError,DomainError})
        stage.wanted_constants += error isa CannotStage && error.wants_constant
        resize!(stage.calls, depth)
        kill!(path)
    end
end

function branch!(moved::Vector{Path}, body::Body, path::Path, condition, jump::Int)
    type_of(condition) === Bool || throw(Throws())
    next = path.pc + 1
    if condition isa Shadow && !must_throw(body, next) && !must_throw(body, jump)
        other = fork!(path, condition)
        other.pc, condition = jump, true
        push!(moved, other)
    elseif condition isa Shadow
        wanted = must_throw(body, jump)
        check!(path, wanted ? condition : operation!(path, :invert, Bool, Any[condition]))
        condition = wanted
    end
    path.pc = condition ? next : jump
    must_throw(body, path.pc) && throw(Throws())
    push!(moved, path)
end
