# The last passes over control flow, for a program that nothing will differentiate any more.

"`program` as an executor takes it."
function executable_form(program::Program)
    program = optimise(program)
    return any(s -> is_control(s) || s.op === :known, program.statements) ? prune(share_scans(rebuild(settle_statement, program))) : program
end

"Add `f(builder, statement, position, operands)` for each statement, and return the output."
function rebuild!(@nospecialize(f), builder::Builder, program::Program, inputs::Vector{Traced})
    values, caller = similar(inputs, length(program.statements)), builder.source
    for (position, statement) in enumerate(program.statements)
        builder.source = statement.source
        values[position] = statement.op === :input ? inputs[position] :  # `optimise` puts the inputs first
                           f(builder, statement, position, operands(builder, statement, values))
    end
    builder.source = caller
    return program.output == ZERO ? symbolic_zero(builder, program.output_type) : values[program.output]
end

function rebuild(@nospecialize(f), program::Program)
    builder = Builder()
    return finish(rebuild!(f, builder, program, Traced[input(builder, type) for type in input_types(program)]))
end

"`program` without the statements that only steer differentiation."
settle(program::Program) = rebuild(settle_statement, optimise(program))

settle_statement(builder::Builder, statement::Statement, ::Int, args::Vector{Traced}) =
    is_control(statement) ? CONTROL_RULES[statement.op].settle(builder, args, statement.params) :
    statement.op === :known ? args[2] : emit(builder, statement.op, args, statement.params)

"Keeps a statement, and settles the programs in it."
struct SettleInside <: Function
    op::Symbol
end

((; op)::SettleInside)(builder::Builder, args::Vector{Traced}, params::Vector{Any}) =
    emit(builder, op, args, Any[param isa Program ? settle(param) : param for param in params])

"A settled `program` whose control statements compute only the outputs that it uses."
function prune(program::Program)
    statements = program.statements
    any(is_control, statements) || return program
    live = Bool[is_guard(s) || may_be_out_of_range(statements, s) || holds_index_checks(s) for s in statements]
    used = Mask[is_control(s) ? fill(false, length((s.type::TupleType).elements)) : Bool[] for s in statements]
    use(id::Int) = id == ZERO || (live[id] = true; fill!(used[id], true))
    use(program.output)
    narrowed = Dict{Int,Narrowed}()
    for position in reverse(eachindex(statements))
        live[position] || continue
        (; op, args, params) = statement = statements[position]
        if is_control(statement)
            narrowed[position] = CONTROL_RULES[op].narrow(params, used[position])
            foreach(use, args[narrowed[position].operands])
        elseif op === :getindex && is_control(statements[args[1]])
            live[args[1]] = used[args[1]][params[1]::Int+1] = true
        else
            foreach(use, args)
        end
    end
    return rebuild(program) do builder, statement, position, args
        live[position] || return symbolic_zero(builder, statement.type)
        is_control(statement) || return emit(builder, statement.op, args, statement.params)
        (; operands, outputs, params) = narrowed[position]
        results = Traced[symbolic_zero(builder, type) for type in (statement.type::TupleType).elements]
        results[outputs] = elements_of(emit(builder, statement.op, args[operands], params))
        make_tuple(builder, results)
    end
end
