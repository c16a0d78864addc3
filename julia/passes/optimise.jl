"""
`program` with sub-programs inlined, gradients expanded, common subexpressions shared and dead
code removed. Guards count as live unless `keep_guards` is false.
"""
function optimise(program::Program; keep_guards::Bool=true)
    builder = Builder()
    inputs = Traced[input(builder, type) for type in input_types(program)]
    return finish(inline!(builder, program, inputs); keep_guards)
end

"Whether a statement checks something, and so must run even if its result is not used."
function is_guard((; op, params)::Statement)
    op in (:guard, :true_positions) && return true
    op in (:scan, :cond, :while_loop, :call, :batch) || return false
    return any(param -> param isa Program && any(is_guard, param.statements), params)
end

"The program that computes `output`, without dead code."
function finish(output::Traced; keep_guards::Bool=true)
    statements = output.builder.statements
    live = Bool[s.op === :input || (keep_guards && (is_guard(s) || holds_index_checks(s))) for s in statements]
    output.id == ZERO || (live[output.id] = true)
    for position in reverse(eachindex(statements))
        live[position] || continue
        foreach(id -> id == ZERO || (live[id] = true), statements[position].args)
    end
    keep_guards && keep_index_checks!(live, statements)
    positions = cumsum(live)
    renumber(id::Int) = id == ZERO ? ZERO : positions[id]
    kept = Statement[
        Statement(s.op, map(renumber, s.args), s.params, s.type, s.source) for s in statements[live]
    ]
    return Program(kept, renumber(output.id), output.type)
end
