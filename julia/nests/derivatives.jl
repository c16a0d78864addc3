# What both modes need: which values are differentiated, and the primitives' own rules on single numbers.

"The floats that depend on a wanted input, and that a seeded output depends on."
struct Activity
    values::Mask
    arrays::Mask
end

is_active(activity::Activity, (; result, array, param)::Instruction) =
    param isa Call ? any(a -> activity.arrays[a], call_outputs(param)) : result != 0 ? activity.values[result] : array != 0 && activity.arrays[array]

"`wanted` are positions among the inputs, and `seeded` among the outputs."
function Activity(code::Code, wanted::Ints, seeded::Ints)
    values = length(code.dtypes)
    edges = Pair{Int,Int}[]
    for instruction in flattened(code.body)
        (; op, result, args, array, param) = instruction
        if param isa Call
            append!(edges, values + from => values + to for from in call_inputs(param) for to in call_outputs(param))
        elseif op === :load
            push!(edges, values + array => result)
        elseif is_write(instruction)
            push!(edges, args[1] => values + array)
        elseif result != 0 && op !== :stop_gradient
            append!(edges, arg => result for arg in args)
        end
    end
    is_float = Bool[holds_floats(ArrayType(dtype, Int[])) for dtype in code.dtypes]
    append!(is_float, holds_floats(array_type(code, array)) for array in 1:array_count(code))
    filter!(edge -> is_float[edge.first] && is_float[edge.second], edges)
    varied = reached(edges, wanted .+ values, length(is_float))
    useful = reached(reverse!(map(reverse, edges)), seeded .+ (values + length(code.inputs)), length(is_float))
    active = Mask(varied .& useful)
    return Activity(active[1:values], active[values+1:end])
end

function reached(edges::Vector{Pair{Int,Int}}, starts::Ints, nodes::Int)
    found, before = Bool[node in starts for node in 1:nodes], -1
    while count(found) != before
        before = count(found)
        foreach(edge -> found[edge.second] |= found[edge.first], edges)
    end
    return found
end

"""
The gradient of an elementwise `instruction` for the operand at `position`, as a program of the gradient of
its result, that result, and its operands. It is `nothing` if that gradient is zero.
"""
function gradient_program(code::Code, defined::Dict{Int,Instruction}, instruction::Instruction, position::Int)
    (; op, result, args, source) = instruction
    builder, type = Builder(), ArrayType(code.dtypes[result], Int[])
    dy, y = input(builder, type), input(builder, type)
    operands = new_inputs(builder, IRType[ArrayType(code.dtypes[arg], Int[]) for arg in args])
    for (i, arg) in enumerate(args)
        defined[arg].op === :literal && (operands[i] = literal(builder, code.dtypes[arg], defined[arg].param))
    end
    statement = Statement(op, collect(eachindex(args)), op === :cast ? Any[type.dtype] : NO_PARAMS, type, source)
    gradient = apply_rule(builder, statement, position, dy, y, operands)
    return gradient isa Traced ? finish(instantiate(gradient)) : nothing
end

"The same for the change in the result, from a change in that operand. A rule is linear, so this is its own gradient."
function change_program(code::Code, defined::Dict{Int,Instruction}, instruction::Instruction, position::Int)
    rule = gradient_program(code, defined, instruction, position)
    rule === nothing && return nothing
    builder, types = Builder(), input_types(rule)
    change = input(builder, rule.output_type)
    inputs = [instantiate(symbolic_zero(builder, types[1])); new_inputs(builder, types[2:end])]
    tangent = first(gradients!(builder, rule, Bool[i == 1 for i in eachindex(types)], change, inputs))
    return finish(instantiate(from_tangent(builder, tangent, types[1])))
end
