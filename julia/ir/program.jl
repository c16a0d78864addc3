"An element of a `tuple`, or an output, that is known to be zero. It has no statement."
const ZERO = 0

"`op` applied to earlier statements (`args`, by position) and to static `params`."
mutable struct Statement
    const op::Symbol
    const args::Ints
    const params::Vector{Any}
    const type::IRType
    const source::Source
end

"A pure function in single-assignment form. Its arguments are its `input` statements, in order."
mutable struct Program
    const statements::Vector{Statement}
    const output::Int
    const output_type::IRType
end

input_types(program::Program) = IRType[s.type for s in program.statements if s.op === :input]

"For each statement, the position of the last one that reads it; the output is read after all."
function last_uses(program::Program)
    last_use = zeros(Int, length(program.statements))
    for (position, statement) in enumerate(program.statements), arg in statement.args
        arg == ZERO || (last_use[arg] = position)
    end
    program.output == ZERO || (last_use[program.output] = typemax(Int))
    return last_use
end
