"Add the reverse pass of `program` at `inputs`, and return the tuple of gradients for its first `count` inputs."
function pullback!(
    builder::Builder, program::Program, count::Int, cotangent::Traced, inputs::Vector{Traced},
)
    tangents = gradients!(builder, program, Bool[i <= count for i in eachindex(inputs)], to_tangent(cotangent), inputs)
    return make_tuple(builder, Traced[from_tangent(builder, tangents[i], inputs[i].type) for i in 1:count])
end

"""
Add the reverse pass of `program` at `inputs`, and return a tangent for each; it is zero unless the
input is `wanted`. Guards are left to whoever computes the program's value.
"""
function gradients!(builder::Builder, program::Program, wanted::Mask, cotangent::Tangent, inputs::Vector{Traced})
    program = optimise(program; keep_guards=false)
    statements, caller = program.statements, builder.source
    values = replay!(builder, program, inputs)
    active = dependent_statements(program, wanted, true)
    tangents = Tangent[ZeroTangent() for _ in statements]
    program.output == ZERO || !active[program.output] || (tangents[program.output] = cotangent)
    for position in reverse(eachindex(statements))
        statement, dy = statements[position], tangents[position]
        dy isa ZeroTangent && continue
        builder.source = statement.source
        jointly = is_control(statement) ? control_gradients(builder, statement, dy, values, active) : nothing
        # Last operand first: the gradient of a write reads its region before clearing it, which
        # lets the executor clear it in place.
        for index in reverse(eachindex(statement.args))
            id = statement.args[index]
            id != ZERO && active[id] || continue
            gradient = jointly !== nothing ? jointly[index] :
                       statement.op === :tuple ? part(dy::TupleTangent, index - 1) :
                       apply_rule(builder, statement, index, dy, values[position], values)
            tangents[id] = accumulate_tangent!(tangents[id], gradient)
        end
    end
    builder.source = caller
    return tangents[eachindex(inputs)]  # `optimise` puts the inputs first
end

"A statement that holds programs gives the gradients of all its operands in one pass."
function control_gradients(builder::Builder, statement::Statement, dy::TupleTangent, values::Vector{Traced}, active::Mask)
    args = operands(builder, statement, values)
    return CONTROL_RULES[statement.op].gradients(builder, args, statement.params, active[statement.args], dy)::Vector{Tangent}
end

function apply_rule(
    builder::Builder, statement::Statement, index::Int, dy::Tangent, y::Traced, values::Vector{Traced},
)::Tangent
    args, func = operands(builder, statement, values), PRIMITIVES[statement.op].func
    builder.in_rule = true
    gradient = invokelatest(gradient_rule, func, Val(index), dy, y, args..., statement.params...)
    builder.in_rule = false
    gradient isa NoRule && throw(missing_rule(statement, index, args))
    return gradient isa Traced ? project(gradient, args[index].type) : gradient
end

function missing_rule(statement::Statement, index::Int, args::Vector{Traced})
    types = join([arg.type for arg in args], ", ")
    message = "$(statement.op)($types) has no differentiation rule for argument $index. " *
              "Define one in Julia with @diffrule, or pass that argument through stop_gradient."
    return ProgramError(:no_rule, message, statement.source)
end
