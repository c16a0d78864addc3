# Values that are quicker to compute again than to keep: the sums, differences and products of arrays
# that broadcast to a much larger one, such as the offsets between all pairs of points.

const CHEAP_OPERATIONS = (:add, :subtract, :multiply)

function is_expansion(statements::Vector{Statement}, statement::Statement)
    statement.op in CHEAP_OPERATIONS && is_large(statements, statement) || return false
    return all(id -> 8 * byte_count(statements[id].type) <= byte_count(statement.type), statement.args)
end

"`program` with a copy of each expansion in every run of elementwise statements that reads it."
function with_recomputation(program::Program)
    statements = program.statements
    repeated = Bool[is_expansion(statements, statement) for statement in statements]
    any(repeated) || return program
    is_loop(op::Symbol) = is_elementwise(op) || haskey(REDUCTIONS, op)
    program.output == ZERO || (repeated[program.output] = false)
    for (; op, args) in statements, id in args
        id == ZERO || is_loop(op) || (repeated[id] = false)  # it has to be in memory anyway
    end
    for (position, statement) in enumerate(statements)  # the operands of a copy must stay at hand
        repeated[position] && foreach(id -> repeated[id] = false, statement.args)
    end
    result, positions, run_start = Statement[], zeros(Int, length(statements)), 1
    renumbered(s::Statement) = Statement(s.op, Int[id == ZERO ? ZERO : positions[id] for id in s.args], s.params, s.type, s.source)
    for (position, statement) in enumerate(statements)
        for id in statement.args
            id != ZERO && repeated[id] && positions[id] < run_start && (positions[id] = length(push!(result, renumbered(statements[id]))))
        end
        repeated[position] || (positions[position] = length(push!(result, renumbered(statement))))
        is_elementwise(statement.op) || !is_large(statements, statement) || (run_start = length(result) + 1)
    end
    return Program(result, program.output == ZERO ? ZERO : positions[program.output], program.output_type)
end
