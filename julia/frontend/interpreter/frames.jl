# Running methods a step at a time. The frames are on the heap, so deep recursion cannot end the process.

const MAX_CALL_DEPTH = 200_000

"A `try` that has been entered."
struct Handler
    frame::Frame
    step::Step
    exceptions::Int
    scope::Any
end

function operand(context::Context, body::Body, registers::Vector{Any}, register::Int)
    x = registers[register]
    x isa Scalar && return settled(x)
    if x isa Late
        subject = x.subject
        subject isa GlobalRef && return read_global(context, subject)
        call = operands(context, body, registers, subject)
        return call[1](call[2:end]...)
    end
    x isa Unset || return x
    throw(register <= length(body.slot_names) ? UndefVarError(body.slot_names[register], :local) : UndefVarError(:T, :static_parameter))
end

function operands(context::Context, body::Body, registers::Vector{Any}, args::Ints)
    values = Vector{Any}(undef, length(args))
    for i in eachindex(args)
        values[i] = operand(context, body, registers, args[i])
    end
    return values
end

"The value of a `step` that does not jump, or the `Frame` that will compute it."
function evaluate(context::Context, target::Target, registers::Vector{Any}, step::Step)
    (; op, args), body = step, target.body::Body
    op === :copy && return operand(context, body, registers, args[1])
    op === :unset && return UNSET
    if op === :isdefined
        x = registers[args[1]]
        return x isa Late ? global_value(x.subject::GlobalRef) !== UNSET : x !== UNSET
    end
    values = operands(context, body, registers, args)
    op === :call && return dispatch(context, values, step)
    op === :new && return build(context, values[1]::DataType, values[2:end])
    op === :splatnew && return build(context, values[1]::DataType, all_fields(context, values[2]))
    op === :foreigncall && return call_foreign(context, target, step, values)
    context isa Path && cannot_stage()
    op === :the_exception && return last(context.session.exceptions)
    refuse("The code has a `$(step.detail)` expression, which cannot be traced. Move it into a function that gets no traced values.")
end

function assign!(registers::Vector{Any}, step::Step, value)
    registers[step.result] = value
    step.slot == 0 || (registers[step.slot] = value)
    return nothing
end

function enter!(tape::Tape, frame::Frame)
    caller = tape.session.frame::Union{Nothing,Frame}
    frame.caller, frame.depth, frame.source = caller, caller === nothing ? 0 : caller.depth + 1, tape.builder.source
    frame.depth < MAX_CALL_DEPTH || throw(StackOverflowError())
    return tape.session.frame = frame
end

"Run the innermost frame, and those that it calls or returns to, until `first` returns."
function run_frames(tape::Tape, first::Frame, handlers::Vector{Handler})
    session, builder = tape.session, tape.builder
    frame, came_from = session.frame::Frame, 0
    while true
        body, registers, pc = frame.target.body::Body, frame.registers, frame.pc
        step = body.steps[pc]
        op, loop = step.op, step.loop
        op === :skip && loop === nothing && ((frame.pc, came_from) = (pc + 1, pc); continue)
        builder.source = body.is_users ? step.source : frame.source
        if loop !== nothing && at_head!(tape, frame, loop, pc <= came_from <= loop.last)
            came_from = pc
            continue
        end
        came_from = pc
        if op === :goto
            frame.pc = step.jump
        elseif op === :branch
            condition = decided(tape, operand(tape, body, registers, step.args[1]))
            condition isa Bool || throw(TypeError(:if, "", Bool, condition))
            frame.pc = condition ? pc + 1 : step.jump
        elseif op === :return
            value = operand(tape, body, registers, step.args[1])
            frame === first && return value
            frame = session.frame = frame.caller::Frame
            assign!(frame.registers, (frame.target.body::Body).steps[frame.pc], value)
            frame.pc, came_from = frame.pc + 1, frame.pc
        elseif op === :enter
            push!(handlers, Handler(frame, step, length(session.exceptions), session.scope))
            isempty(step.args) || (session.scope = decided(tape, operand(tape, body, registers, step.args[1])))
            registers[step.result], frame.pc = length(session.exceptions), pc + 1
        elseif op === :leave
            foreach(_ -> session.scope = pop!(handlers).scope, step.args)
            frame.pc += 1
        elseif op === :pop_exception || op === :skip
            op === :skip || resize!(session.exceptions, registers[step.args[1]]::Int)
            frame.pc += 1
        elseif (value = evaluate(tape, frame.target, registers, step)) isa Frame
            frame, came_from = enter!(tape, value), 0
        else
            assign!(registers, step, value)
            frame.pc += 1
        end
    end
end

"Note the user's lines that `error` comes from, unless it has been thrown again."
function note_failure!(session::Session, error, stack::Vector)
    plain(session.thrown) === error || ((session.thrown, session.thrown_from) = (error, Source[]))
    isempty(session.thrown_from) && !(error isa Union{ProgramError,InterruptException}) || return
    # Only what Julia has run for the interpreter: the lines that called this package are on the stack in any case.
    lines, frame = setdiff(user_lines(stack), user_lines(backtrace())), session.frame
    while frame isa Frame && length(lines) < MAX_FRAMES
        body = frame.target.body::Body
        body.is_users && push!(lines, body.steps[frame.pc].source)
        frame = frame.caller
    end
    session.thrown_from = unique!(lines)
end

"The value of `call`, which is a function and its arguments."
function interpret(tape::Tape, call::Vector{Any})
    session, source = tape.session, tape.builder.source
    first = dispatch(tape, call)
    first isa Frame || return first
    outer, exceptions, scope, handlers = session.frame, length(session.exceptions), session.scope, Handler[]
    enter!(tape, first)
    try
        while true
            try
                return run_frames(tape, first, handlers)
            catch error
                note_failure!(session, error, catch_backtrace())
                isempty(handlers) && rethrow()
                handler = pop!(handlers)
                session.frame, session.scope, handler.frame.pc = handler.frame, handler.scope, handler.step.jump
                push!(resize!(session.exceptions, handler.exceptions), session.thrown)
            end
        end
    finally
        session.frame, session.scope, tape.builder.source = outer, scope, source
        resize!(session.exceptions, exceptions)
    end
end

"The same, in a trace or outside any, with the newest methods, and with the user's lines in the backtrace of an error."
function call_value(call::Vector{Any})
    tape = current_tape()
    tape === nothing && return invokelatest(call...)
    (; session) = tape
    try
        return invokelatest(interpret, tape, call)
    catch error
        plain(session.thrown) === error && !isempty(session.thrown_from) || rethrow()
    end
    throw_from(plain(session.thrown), session.thrown_from)
end
