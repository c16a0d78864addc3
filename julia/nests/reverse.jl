# Reverse mode: a forward sweep that also fills the stack, and a reverse sweep that empties it.

"""
The two sweeps of `code`. The forward one has its inputs and outputs. The reverse one takes those inputs
and the gradients of the `seeded` outputs, and gives the gradients of the `wanted` inputs.
"""
function sweeps(code::Code, wanted::Ints, seeded::Ints)
    code = simplified(code)
    code, extras = with_extras(with_sunk_values(code, Activity(code, wanted, seeded)))
    activity, layout = Activity(code, wanted, seeded), Layout(code)
    calls = Call[i.param for i in flattened(code.body) if i.param isa Call]
    for_calls = Int[a for call in calls if any(activity.arrays[call_outputs(call)]) for a in call_inputs(call)]
    candidates = filter(a -> !is_input(code, a) && !isempty(array_type(code, a).shape), 1:array_count(code))
    setdiff!(candidates, Int[a for call in calls for a in call.arrays])
    # A first attempt shows which arrays are read again more often than they are written.
    trial = reverse_sweep(code, layout, activity, extras, wanted, seeded, [candidates; for_calls])
    restored = [filter(a -> trial.reads[a] > trial.writes[a] + prod(array_type(code, a).shape), candidates); for_calls]
    sweep = reverse_sweep(code, layout, activity, extras, wanted, seeded, restored)
    w = Writer(code.inputs, code.outputs, code.locals, code.dtypes)
    recording_block!(w, code.body, sweep.saved)
    move_arrays!(w, :reserve, restored)
    return simplified(w.code), simplified(sweep.writer.code)
end

"For a write, the value that it overwrites; for a loop that may stop early, the number of its rounds."
const Extras = IdDict{Instruction,Int}

function with_extras(code::Code)
    w, extras = Writer(code.inputs, code.outputs, code.locals, code.dtypes), Extras()
    add_extras!(w, extras, code.body)
    return w.code, extras
end

function add_extras!(w::Writer, extras::Extras, block::Instructions)::Nothing
    for instruction in block
        (; op, result, args, array, param, source) = instruction
        blocks = Instructions[block!(() -> add_extras!(w, extras, inner), w) for inner in instruction.blocks]
        extra, rounds = is_write(instruction) ? load!(w, array, index_of(instruction)) : 0, 0
        if is_loop(instruction) && array != 0
            rounds = new_variable!(w, Int64)
            write!(w, :store, rounds, literal!(w, 0))
            append!(blocks[1], block!(() -> write!(w, :store, rounds, compute!(w, :add, Int64, result, literal!(w, 1))), w))
        end
        w.source = source
        add!(w, op, result, args, array, param, blocks)
        added = last(last(w.blocks))
        extras[added] = rounds == 0 ? extra : load!(w, rounds)
    end
end

function reverse_sweep(code::Code, layout::Layout, activity::Activity, extras::Extras, wanted::Ints, seeded::Ints, restored::Ints)
    inputs = length(code.inputs)
    w = Writer([code.inputs; code.outputs[seeded]], code.inputs[wanted])
    arrays = Int[is_input(code, a) ? a : a in restored ? new_local!(w, array_type(code, a)) : 0 for a in 1:array_count(code)]
    adjoints = Int[activity.arrays[a] && !is_input(code, a) ? new_local!(w, array_type(code, a)) : 0 for a in eachindex(arrays)]
    adjoints[wanted] = (inputs + length(seeded)) .+ eachindex(wanted)
    for (i, position) in enumerate(seeded)
        activity.arrays[inputs+position] && transfer!(w, :store, adjoints[inputs+position], inputs + i)
    end
    move_arrays!(w, :release, reverse(arrays[restored]))
    sweep = Sweep(; writer=w, primal=code, layout, activity, arrays, adjoints)
    append!(w.code.body, reverse_block!(sweep, extras, Scope(; block=code.body, loop=nothing, depth=0, weight=1.0)))
    return sweep
end

"The reverse of a block. The values that it has saved are taken from the stack first, unless a vector loop does that."
function reverse_block!(sweep::Sweep, extras::Extras, scope::Scope)::Instructions
    w = sweep.writer
    push!(sweep.scopes, scope)
    body = block!(w) do
        for instruction in Iterators.reverse(scope.block)
            sweep.position, w.source = first(sweep.layout.spans[instruction]), instruction.source
            reverse_instruction!(sweep, extras, scope, instruction)
        end
    end
    pop!(sweep.scopes)
    sweep.saved[scope.block] = scope.saved
    start = block!(w) do
        isempty(scope.saved) || is_innermost_each(scope.loop) || take_saved!(sweep, scope, release!(sweep, scope, literal!(w, 1)), 0)
        for variable in sort!(collect(values(scope.variables)))
            write!(w, :store, variable, zero!(w, array_type(w.code, variable).dtype))
        end
    end
    return append!(start, body)
end

release!(sweep::Sweep, scope::Scope, count::Int) = stack_room!(sweep.writer, :release, sweep.primal.dtypes[scope.saved], count)

function take_saved!(sweep::Sweep, scope::Scope, starts::Ints, counter::Int)
    for (value, start) in zip(scope.saved, starts)
        add!(sweep.writer, :load, scope.values[value], [slot!(sweep.writer, start, sweep.primal.dtypes[value], counter)], STACK)
    end
end

function add_gradient!(sweep::Sweep, value::Int, gradient::Int)
    w, home = sweep.writer, sweep.layout.homes[value]
    scope = sweep.scopes[findlast(s -> s.block === home, sweep.scopes)::Int]
    if scope === last(sweep.scopes)
        scope.gradients[value] = sum!(w, get(scope.gradients, value, 0), gradient)
    else
        write!(w, :accumulate, get!(() -> new_variable!(w, dtype_at(w, gradient)), scope.variables, value), gradient)
    end
end

recall_all!(sweep::Sweep, values::Ints) = Int[recall!(sweep, value) for value in values]

function reverse_instruction!(sweep::Sweep, extras::Extras, scope::Scope, instruction::Instruction)
    (; op, result, args, array, param), (; activity, adjoints), w = instruction, sweep, sweep.writer
    if op === :if
        sides = Instructions[
            reverse_block!(sweep, extras, Scope(; block, loop=nothing, scope.depth, scope.weight)) for block in instruction.blocks
        ]
        sweep.position = last(sweep.layout.spans[instruction])
        all(isempty, sides) || add!(w, :if, 0, recall_all!(sweep, args), 0, nothing, sides)
    elseif is_loop(instruction)
        reverse_loop!(sweep, extras, scope, instruction)
    elseif is_write(instruction)
        sweep.writes[array] += scope.weight
        if sweep.arrays[array] != 0
            write!(w, :store, sweep.arrays[array], recall!(sweep, extras[instruction]), recall_all!(sweep, args[2:end]))
        end
        activity.arrays[array] && (op === :store || activity.values[args[1]]) || return
        index = recall_all!(sweep, args[2:end])
        activity.values[args[1]] && add_gradient!(sweep, args[1], load!(w, adjoints[array], index))
        op === :store && write!(w, :store, adjoints[array], zero!(w, sweep.primal.dtypes[args[1]]), index)
    elseif param isa Call
        is_active(activity, instruction) && reverse_call!(sweep, param)
    elseif result != 0 && activity.values[result]
        dy = sum!(w, get(scope.gradients, result, 0), haskey(scope.variables, result) ? load!(w, scope.variables[result]) : 0)
        dy == 0 && return
        op === :load && return write!(w, :accumulate, adjoints[array], dy, recall_all!(sweep, args))
        for (position, arg) in enumerate(args)
            program = activity.values[arg] ? gradient_program(sweep.primal, sweep.layout.defined, instruction, position) : nothing
            program === nothing && continue
            add_gradient!(sweep, arg, inline!(i -> i == 1 ? dy : recall!(sweep, i == 2 ? result : args[i-2]), w, program))
        end
    end
end

"What is assumed of a loop whose length is not known."
const USUAL_ROUNDS = 32

function reverse_loop!(sweep::Sweep, extras::Extras, outer::Scope, loop::Instruction)
    w, bound = sweep.writer, sweep.layout.defined[loop.args[1]]
    rounds = bound.op === :literal && loop.array == 0 ? bound.param::Int : USUAL_ROUNDS
    scope = Scope(; block=loop.blocks[1], loop, depth=outer.depth + 1, weight=outer.weight * rounds)
    is_vector, counter = is_innermost_each(loop), new_value!(w, Int64)
    scope.values[loop.result] = forward_counter = is_vector ? counter : new_value!(w, Int64)
    body = reverse_block!(sweep, extras, scope)
    isempty(body) && return
    sweep.position, w.source = last(sweep.layout.spans[loop]), loop.source
    count = recall!(sweep, loop.array == 0 ? loop.args[1] : extras[loop])
    if is_vector
        starts = isempty(scope.saved) ? Int[] : release!(sweep, scope, count)
        return vector_loops!(sweep, counter, count, append!(block!(() -> take_saved!(sweep, scope, starts, counter), w), body))
    end
    last_round = compute!(w, :subtract, Int64, count, literal!(w, 1))
    start = block!(() -> add!(w, :subtract, forward_counter, [last_round, counter]), w)
    add!(w, loop.op === :each ? :for : loop.op, counter, [count], 0, nothing, [append!(start, body)])
end

"For each value in the `body` of a loop that changes with its `counter`, by how much; or `nothing` if that is not known."
function strides_in(body::Instructions, counter::Int)
    strides, literals = Dict{Int,Union{Nothing,Int}}(counter => 1), Dict{Int,Any}()
    for (; op, result, args, param) in body
        op === :literal && (literals[result] = param)
        result != 0 && any(arg -> haskey(strides, arg), args) || continue
        a, b = get(strides, args[1], 0), get(strides, args[end], 0)
        factor = get(literals, args[a === 0 ? 1 : end], nothing)
        strides[result] = a === nothing || b === nothing ? nothing : op === :add ? a + b : op === :subtract ? a - b :
                          op === :multiply && factor isa Int ? (a + b) * factor : nothing
    end
    return strides
end

"""
The reverse of a vector loop, as vector loops. Neighbouring rounds may add into the same element, as in a
stencil, so each place in an array gets a loop of its own. The overwritten elements are put back before all.
"""
function vector_loops!(sweep::Sweep, counter::Int, count::Int, body::Instructions)
    w, passes, places = sweep.writer, IdDict{Instruction,Int}(), Dict{Int,Ints}()
    strides = strides_in(body, counter)
    writes, is_independent = filter(i -> is_write(i) && length(i.args) == 2, body), true
    for write in writes
        write.array in sweep.arrays && (passes[write] = 0; continue)
        is_independent &= something(get(strides, write.args[2], 0), 0) != 0
        # The gradient of this round's own result is changed in the last loop, after the others have read it.
        any(i -> (i.op === :store || i.op === :load) && i.array == write.array && index_of(i) == write.args[2:end], body) && continue
        known = get!(Ints, places, write.array)
        write.args[2] in known || push!(known, write.args[2])
        passes[write] = findfirst(==(write.args[2]), known)::Int
    end
    is_independent || return add!(w, :for, counter, [count], 0, nothing, [body])
    final = maximum(values(passes); init=1)
    for pass in 0:final
        kept = filter(i -> !is_write(i) || get(passes, i, final) == pass, body)
        any(is_write, kept) && add!(w, :each, counter, [count], 0, nothing, [kept])
    end
end

function reverse_call!(sweep::Sweep, call::Call)
    (; activity, adjoints), w, inputs, outputs = sweep, sweep.writer, call_inputs(call), call_outputs(call)
    wanted, seeded, types = activity.arrays[inputs], findall(activity.arrays[outputs]), input_types(call.program)
    program = subprogram([types; output_types(call.program)[seeded]], w.source) do builder, given
        wanted_gradients!(builder, call.program, wanted, seeded, given[length(types)+1:end], given[eachindex(types)])
    end
    gradients = Int[new_local!(w, type) for type in types[wanted]]
    add!(w, :call, 0, Int[], 0, Call(program, [sweep.arrays[inputs]; adjoints[outputs[seeded]]; gradients]))
    foreach((input, gradient) -> transfer!(w, :accumulate, adjoints[input], gradient), inputs[wanted], gradients)
    for array in adjoints[outputs[seeded]]
        type = array_type(w.code, array)
        for_elements!(index -> write!(w, :store, array, zero!(w, type.dtype), index), w, type)
    end
end
