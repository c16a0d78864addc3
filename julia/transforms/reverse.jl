"""
Add the reverse pass of `program` at `inputs`, and return the tuple of gradients for its first
`count` inputs. Guards are left to whoever computes the program's value.
"""
function pullback!(
    builder::Builder, program::Program, count::Int, cotangent::Traced, inputs::Vector{Traced},
)
    program = optimise(program; keep_guards=false)
    statements, caller = program.statements, builder.source
    values = replay!(builder, program, inputs)
    active = active_statements(program, count)
    tangents = Tangent[ZeroTangent() for _ in statements]
    program.output == ZERO || (tangents[program.output] = to_tangent(cotangent))
    for position in reverse(eachindex(statements))
        statement, dy = statements[position], tangents[position]
        active[position] && !(dy isa ZeroTangent) || continue
        builder.source = statement.source
        # Last operand first: the gradient of a write reads its region before clearing it, which
        # lets the executor clear it in place.
        for index in reverse(eachindex(statement.args))
            id = statement.args[index]
            id != ZERO && active[id] || continue
            gradient = statement.op === :tuple ? part(dy::TupleTangent, index - 1) :
                       apply_rule(builder, statement, index, dy, values[position], values)
            tangents[id] = accumulate_tangent!(tangents[id], gradient)
        end
    end
    builder.source = caller
    # `optimise` puts the inputs first.
    return make_tuple(builder, Traced[from_tangent(builder, tangents[i], inputs[i].type) for i in 1:count])
end

"Which statements hold floats that depend on the first `count` inputs."
function active_statements(program::Program, count::Int)
    active = falses(length(program.statements))
    for (position, statement) in enumerate(program.statements)
        depends = position <= count || any(id -> id != ZERO && active[id], statement.args)
        active[position] = depends && holds_floats(statement.type)
    end
    return active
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
