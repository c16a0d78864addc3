# Forward mode: code that carries a change beside each active value and array.

struct Tangents
    writer::Writer
    primal::Code
    defined::Dict{Int,Instruction}
    activity::Activity
    "For each array of the primal code, its new number, and that of its change."
    arrays::Ints
    shadows::Ints
    "For each value, that of its change, or 0."
    changes::Ints
end

"From the inputs of `code`, and then changes in the `wanted` ones, to the changes in its `seeded` outputs."
function tangent_code(code::Code, wanted::Ints, seeded::Ints)
    code = simplified(code)
    activity, inputs = Activity(code, wanted, seeded), length(code.inputs)
    w = Writer([code.inputs; code.inputs[wanted]], code.outputs[seeded], IRType[], code.dtypes)
    arrays = Int[is_input(code, a) ? a : new_local!(w, array_type(code, a)) for a in 1:array_count(code)]
    shadows = zero(arrays)
    shadows[[wanted; seeded .+ inputs]] = inputs .+ (1:length(wanted)+length(seeded))
    for a in eachindex(arrays)
        activity.arrays[a] && shadows[a] == 0 && (shadows[a] = new_local!(w, array_type(code, a)))
    end
    tangent_block!(Tangents(w, code, definitions(code), activity, arrays, shadows, zeros(Int, length(code.dtypes))), code.body)
    return simplified(w.code)
end

function tangent_block!(t::Tangents, block::Instructions)::Nothing
    w = t.writer
    for instruction in block
        (; op, result, args, array, param, source) = instruction
        blocks = Instructions[block!(() -> tangent_block!(t, inner), w) for inner in instruction.blocks]
        w.source = source
        add!(w, op, result, args, array == 0 ? 0 : t.arrays[array], param isa Call ? Call(param.program, t.arrays[param.arrays]) : param, blocks)
        is_active(t.activity, instruction) || continue
        if param isa Call
            tangent_call!(t, param)
        elseif op === :load
            t.changes[result] = load!(w, t.shadows[array], args)
        elseif is_write(instruction)
            change = t.changes[args[1]]
            write!(w, op, t.shadows[array], change == 0 ? zero!(w, dtype_at(w, args[1])) : change, args[2:end])
        else
            for (position, arg) in enumerate(args)
                t.changes[arg] == 0 && continue
                program, inputs = change_program(t.primal, t.defined, instruction, position), [t.changes[arg]; result; args]
                program === nothing || (t.changes[result] = sum!(w, t.changes[result], inline!(i -> inputs[i], w, program)))
            end
        end
    end
end

function tangent_call!(t::Tangents, call::Call)
    inputs, outputs = call_inputs(call), call_outputs(call)
    moving, seeded, types = t.activity.arrays[inputs], findall(t.activity.arrays[outputs]), input_types(call.program)
    program = subprogram([types; types[moving]], t.writer.source) do builder, given
        forward_mode!(builder, call.program, moving, seeded, given[length(types)+1:end], given[eachindex(types)])
    end
    add!(t.writer, :call, 0, Int[], 0, Call(program, [t.arrays[inputs]; t.shadows[inputs[moving]]; t.shadows[outputs[seeded]]]))
end
