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
    active, unstopped = dependent_statements(program, wanted, true), unstopped_statements(program, wanted)
    tangents = Tangent[ZeroTangent() for _ in statements]
    program.output == ZERO || !active[program.output] || (tangents[program.output] = cotangent)
    for position in reverse(eachindex(statements))
        statement, dy = statements[position], tangents[position]
        dy isa ZeroTangent && continue
        builder.source = statement.source
        try
            propagate!(tangents, builder, statement, dy, values[position], values, active, unstopped)
        catch error
            is_innermost = error isa ProgramError && error.kind === :no_rule && (statement.op === :custom_vjp || !holds_programs(statement))
            is_innermost && (DEBUG_STATE[] = (; program, statement))
            rethrow()
        end
    end
    builder.source = caller
    return tangents[eachindex(inputs)]  # `optimise` puts the inputs first
end

holds_programs(statement::Statement) = any(param -> param isa Program, statement.params)

"Which statements of an optimised `program` depend on the `wanted` inputs by a way with no `stop_gradient`."
function unstopped_statements(program::Program, wanted::Mask)
    active = fill(false, length(program.statements))
    for (position, (; op, args, type)) in enumerate(program.statements)
        depends = op === :input ? wanted[position] : op !== :stop_gradient && any(id -> id != ZERO && active[id], args)
        active[position] = depends && holds_floats(type)
    end
    return active
end

"Add to the `tangents` of the operands of `statement`, whose value `y` has the gradient `dy`."
function propagate!(
    tangents::Vector{Tangent}, builder::Builder, statement::Statement, dy::Tangent, y::Traced, values::Vector{Traced},
    active::Mask, unstopped::Mask,
)
    jointly = is_control(statement) ? control_gradients(builder, statement, dy, y, values, active) : nothing
    # Last operand first: the gradient of a write reads its region before clearing it, which
    # lets the executor clear it in place.
    for index in reverse(eachindex(statement.args))
        id = statement.args[index]
        id != ZERO && active[id] || continue
        gradient = jointly !== nothing ? jointly[index] :
                   statement.op === :tuple ? part(dy::TupleTangent, index - 1) :
                   apply_rule(builder, statement, index, dy, y, values)
        gradient isa Traced && unstopped[id] && check_not_missing(gradient)
        tangents[id] = accumulate_tangent!(tangents[id], gradient)
    end
end

"""
As a residual of a `custom_vjp`, the result at `position` of that same statement, whose value is
`x`. A rule that reads its function's result is then differentiated by that rule, to any order.
"""
own_result(x::Traced, position::Int) = barrier(x, -position)

resolve_own_result(x::Traced, y::Traced) =
    op_of(x) === :barrier && params_of(x)[1]::Int < 0 ? getindex(y, -(params_of(x)[1]::Int) - 1) : x

"A statement that holds programs gives the gradients of all its operands in one pass."
function control_gradients(builder::Builder, statement::Statement, dy::TupleTangent, y::Traced, values::Vector{Traced}, active::Mask)
    args = operands(builder, statement, values)
    statement.op === :custom_vjp && map!(x -> resolve_own_result(x, y), args, args)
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
    func = PRIMITIVES[statement.op].func
    callee = parentmodule(func) === (@__MODULE__) ? "PyJDiff.$(nameof(func))" : String(nameof(func))
    types, count = String[string(arg.type) for arg in args], length(args) + length(statement.params)
    message = missing_rule_text(String(statement.op), types, index; typed=false, callee, count)
    return ProgramError(:no_rule, message, statement.source)
end
