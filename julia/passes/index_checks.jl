# An index out of range raises in NumPy whether or not the result is used, and so it does here.

is_indexing(statement::Statement) = statement.op in (:gather, :scatter, :scatter_add)

"Whether the integers at `id` were made to be in range, and have only been moved since."
function is_in_range(statements::Vector{Statement}, id::Int)
    while id != ZERO && statements[id].op in (:reshape, :broadcast_to, :permute, :slice)
        id = statements[id].args[1]
    end
    return id == ZERO || statements[id].op in (:argsort, :true_positions, :iota, :literal)
end

function may_be_out_of_range(statements::Vector{Statement}, statement::Statement)
    is_indexing(statement) || return false
    indices = statements[statement.args[2]]
    return indices.op !== :tuple || !all(id -> is_in_range(statements, id), indices.args)
end

"What an indexing statement checks: its indices, and the sizes of the axes that they index."
function checked_by(statements::Vector{Statement}, (; args)::Statement)
    count = length((statements[args[2]].type::TupleType).elements)
    return pushfirst!((statements[args[1]].type::ArrayType).shape[1:count], args[2])
end

"Make `live` each indexing statement whose check no live one makes, and what it reads."
function keep_index_checks!(live::Vector{Bool}, statements::Vector{Statement})
    any(i -> !live[i] && is_indexing(statements[i]), eachindex(live)) || return
    checked = Set{Ints}(checked_by(statements, statements[i]) for i in eachindex(live) if live[i] && is_indexing(statements[i]))
    for position in reverse(eachindex(statements))
        statement = statements[position]
        if may_be_out_of_range(statements, statement)
            live[position] |= !in!(checked_by(statements, statement), checked)
        end
        live[position] && foreach(id -> id == ZERO || (live[id] = true), statement.args)
    end
end

"Whether a statement holds a program that may meet an index out of range."
holds_index_checks((; op, params)::Statement) =
    op in (:scan, :cond, :while_loop) && any(params) do param
        param isa Program && any(s -> may_be_out_of_range(param.statements, s) || holds_index_checks(s), param.statements)
    end
