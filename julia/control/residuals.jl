# The gradient of a loop's step is computed from that step's carries. If it needs only a few numbers
# of a large one, such as the elements that the step read, those *residuals* are saved in its place.

"Smaller carries are always saved whole."
const MIN_SPARED_CARRY = 32

"A backward step in two parts."
struct SplitStep
    "The carries that need not be saved."
    spared::Ints
    "The residuals, from the inputs of the forward step."
    reader::Program
    "The backward step, which takes the residuals after its other inputs and reads no spared carry."
    rest::Program
end

"""
The first small values on every way from the input `carry`, and the large ones before them; or
`nothing` if a large one meets a cotangent, or the small ones add up to no saving.
"""
function residuals_of(program::Program, is_forward::Mask, carry::Int)
    statements = program.statements
    room = prod((statements[carry].type::ArrayType).shape)
    room >= MIN_SPARED_CARRY || return nothing
    small, is_large, room = Int[], fill(false, length(statements)), room ÷ 4
    is_large[carry], limit = true, room
    for (position, (; args, type)) in enumerate(statements)
        any(id -> id != ZERO && is_large[id], args) || continue
        is_forward[position] && position != program.output || return nothing
        is_large[position] = !(type isa ArrayType && prod(type.shape) <= limit)
        is_large[position] || (push!(small, position); room -= prod((type::ArrayType).shape))
    end
    return room < 0 ? nothing : (small, is_large)
end

"Split a `backward` step, whose inputs at `forward` are those of the forward step, `carries` first."
function split_step(backward::Program, forward::UnitRange{Int}, carries::Int)
    # The forward step has made every check already.
    program = optimise(backward; keep_guards=false)
    statements, types = program.statements, input_types(program)
    is_forward = fill(false, length(statements))
    for (position, (; op, args)) in enumerate(statements)
        # What follows a barrier is recomputed on purpose.
        is_forward[position] = op === :input ? position in forward : op !== :barrier && all(id -> id == ZERO || is_forward[id], args)
    end
    spared, residuals, is_dropped = Int[], Int[], fill(false, length(statements))
    for carry in 1:carries
        found = residuals_of(program, is_forward, forward[carry])
        found === nothing && continue
        push!(spared, carry)
        union!(residuals, found[1])
        is_dropped .|= found[2]
    end
    isempty(spared) && return SplitStep(spared, subprogram((_, _) -> Traced[], types[forward], NO_SOURCE), backward)
    filter!(position -> !is_dropped[position], residuals)
    reader = subprogram(types[forward], NO_SOURCE) do builder, inputs
        given = Traced[symbolic_zero(builder, type) for type in types]
        given[forward] = inputs
        replay!(builder, program, given)[residuals]
    end
    rest = subprogram(IRType[types; output_types(reader)], NO_SOURCE) do builder, inputs
        saved = Dict{Int,Traced}(zip(residuals, inputs[length(types)+1:end]))
        output = rebuild!(builder, program, inputs) do _, statement, position, args
            is_dropped[position] ? symbolic_zero(builder, statement.type) :
            haskey(saved, position) ? saved[position] : emit(builder, statement.op, args, statement.params)
        end
        elements_of(output)
    end
    return SplitStep(spared, optimise(reader; keep_guards=false), optimise(rest; keep_guards=false))
end

"The forward step `body`, which also returns the residuals."
function with_residuals(body::Program, (; reader)::SplitStep)
    isempty(output_types(reader)) && return body
    return subprogram(input_types(body), NO_SOURCE) do builder, inputs
        [outputs_of(builder, body, inputs); outputs_of(builder, reader, inputs)]
    end
end
