# Whether a rule is linear in its cotangent, as forward mode assumes.

const SUM_OPS = Set([
    :add, :subtract, :negative, :tuple, :getindex, :cast, :where, :reshape, :permute, :broadcast_to, :slice, :split_axis,
    :concatenate, :set_slice, :add_slice, :gather, :scatter, :scatter_add, :reduce_sum, :cumulative_sum, :barrier,
])
const PRODUCT_OPS = Set([:multiply, :chain_multiply, :matmul, :chain_matmul])

"Primitives that are linear in the operand at one position."
const LINEAR_IN = Dict(:divide => 1, :chain_divide => 1, :solve => 2, :chain_solve => 2)

"Whether the operations of an optimised `program` show it to be affine in its `marked` inputs."
function is_affine(program::Program, marked::Mask)
    varies = dependent_statements(program, marked, false)
    curved = fill(false, length(varies))
    for (position, (; op, args, params, type)) in enumerate(program.statements)
        varies[position] && op !== :input || continue
        moving = findall(id -> id != ZERO && varies[id], args)
        if op === :custom_vjp
            # A function with a rule is affine if that rule reads nothing that varies, beyond its cotangents.
            backward, results = params[1]::Program, params[2]::Int
            curved[position] = any(i -> curved[args[i]], moving[moving.>length(input_ids(backward))]) ||
                               any(i -> i > results && i in moving, findall(read_inputs(backward)))
        else
            keeps_lines = op in PRODUCT_OPS ? length(moving) == 1 : op in SUM_OPS ? holds_floats(type) : moving == [get(LINEAR_IN, op, 0)]
            curved[position] = !keeps_lines || any(i -> curved[args[i]], moving)
        end
    end
    return program.output == ZERO || !curved[program.output]
end
