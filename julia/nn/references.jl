# The recurrent primitives written in plain ones. These run only for derivatives that have no fused
# form: forward mode, and orders above the first.

"""
The gradient of a fused primitive for its operand at `position`, as that of
`reference(args, params...)`, which gives the same results. Each call asks for the gradients of all
operands, so that the builder shares them; the last pass prunes those that nothing reads.
"""
function gradient_by_reference(@nospecialize(reference), position::Int, dy::TupleTangent, args::Vector{Traced}, params...)
    builder = first(args).builder
    program = subprogram((_, inputs) -> reference(inputs, params...), types_of(args), builder.source)
    builder.in_rule = false
    return gradients!(builder, program, fill(true, length(args)), TupleTangent(copy(dy.parts)), args)[position]
end

function stacked(parts::Vector{Traced}, axis::Int)
    shape = insert!(copy(shape_of(first(parts))), axis + 1, 1)
    return concatenate(make_tuple(first(parts).builder, Traced[reshape(x, shape) for x in parts]), axis)
end

function at_index(x::Traced, axis::Int, index::Int)
    shape = shape_of(x)
    return slice(x, with_entry(zero(shape), axis, index), with_entry(one.(shape), axis, 0), deleteat!(copy(shape), axis + 1))
end

"The columns of a matrix in `count` equal parts, and back."
unit_blocks(x::Traced, count::Int) = elements_of(split_axis(x, 1, fill(last(shape_of(x)) ÷ count, count)))
joined(@nospecialize(parts::Tuple)) = concatenate(make_tuple((first(parts)::Traced).builder, Traced[parts...]), 1)

"""
Scan each direction with `step(state, rows, shared) -> (next state, rows...)`, where the `shared`
operands have the directions first. Returns the final state and then the stacked rows.
"""
function scan_directions(
    @nospecialize(step), state::Traced, sequences::Vector{Traced}, shared::Vector{Traced}, lengths::Traced, reversed::Bool,
)
    builder, (steps, batch, directions, _) = state.builder, shape_of(first(sequences))
    running = reshape(iota(builder, steps), [steps, 1, 1]) .< reshape(lengths, [batch, 1])
    results = map(0:directions-1) do direction
        carry, sliced = at_index(state, 1, direction), Traced[running; [at_index(x, 2, direction) for x in sequences]]
        own = Traced[at_index(x, 0, direction) for x in shared]
        types = IRType[carry.type; IRType[row_type(x.type) for x in sliced]; types_of(own)]
        body = subprogram(types, builder.source) do _, inputs
            before, runs = inputs[1], inputs[2]
            after, rows... = step(before, inputs[3:length(sliced)+1], inputs[length(sliced)+2:end])::Vector{Traced}
            Traced[ifelse.(runs, after, before); Traced[ifelse.(runs, row, 0) for row in rows]]
        end
        scan(builder, Traced[carry; sliced; own], ScanParams(body, 1, length(sliced), steps, xor(reversed, direction == 1)))
    end
    return Traced[stacked(Traced[result[i] for result in results], i == 1 ? 1 : 2) for i in eachindex(first(results))]
end

function recurrence_by_scan((inputs, state, weights, biases, lengths)::Vector{Traced}, code::Int)
    cell, shared = CELLS[code+1], Traced[weights, at_index(biases, 0, 0), at_index(biases, 0, 1)]
    final, outputs, gates, history = scan_directions(state, [inputs], shared, lengths, false) do before, (x,), (w, bx, bp)
        parts = unit_blocks(before, state_count(cell))
        p = matmul(parts[1], transpose_matrices(w)) .+ bp
        after, opened, kept = advance(cell, unit_blocks(x .+ bx, gate_count(cell)), unit_blocks(p, gate_count(cell)), parts)
        Traced[joined(after), after[1], joined(opened), joined(kept)]
    end
    return Traced[outputs, final, gates, history]
end

function pullback_by_scan((gates, history, d_outputs, d_final, weights, lengths)::Vector{Traced}, code::Int)
    cell = CELLS[code+1]
    d_state, d_inputs, d_products =
        scan_directions(d_final, [gates, history, d_outputs], [weights], lengths, true) do d_after, (opened, kept, dy), (w,)
            d = unit_blocks(d_after, state_count(cell))
            d[1] = d[1] .+ dy
            dx, dp, direct = retreat(cell, unit_blocks(opened, gate_count(cell)), unit_blocks(kept, history_count(cell)), d)
            Traced[joined((direct[1] .+ chain_matmul(joined(dp), w), Base.tail(direct)...)), joined(dx), joined(dp)]
        end
    return adds_projections(cell) ? Traced[d_inputs, d_state] : Traced[d_inputs, d_state, d_products]
end
