# A program over a whole batch at once. Every array that depends on a mapped input gets a leading
# batch axis; what does not is computed once.

"""
For each primitive, its parameters when every operand has the batch axis:
`(size, params...) -> params`. Elementwise primitives, and those in `BATCH_RULES`, need none.
"""
const BATCHED_PARAMS = Dict{Symbol,Function}(
    :reshape => (size, shape) -> Any[[size; shape]],
    :permute => (_, axes) -> Any[[0; axes .+ 1]],
    :slice => (size, start, step, shape) -> Any[[0; start], [1; step], [size; shape]],
    :split_axis => (_, axis, sizes) -> Any[axis+1, sizes],
    (op => (_, start, step) -> Any[[0; start], [1; step]] for op in (:set_slice, :add_slice))...,
    (op => (_, axes) -> Any[axes.+1] for op in (:reduce_sum, :reduce_max, :reduce_min))...,
    (op => (_, axis) -> Any[axis+1] for op in (:concatenate, :cumulative_sum))...,
)

"A statement to batch: its operands, and which of them have the batch axis."
struct Batching
    statement::Statement
    size::Int
    args::Vector{Traced}
    batched::Vector{Bool}
end

batched_type(t::ArrayType, size::Int) = with_shape(t, [size; t.shape])
batched_type(t::TupleType, size::Int) = TupleType(IRType[batched_type(e, size) for e in t.elements])

"`x`, which lacks the batch axis, repeated along it."
function repeat_over_batch(x::Traced, size::Int)::Traced
    x.id == ZERO && return symbolic_zero(x.builder, batched_type(x.type, size))
    x.type isa ArrayType && return broadcast_to(x, [size; shape_of(x)])
    return make_tuple(x.builder, Traced[repeat_over_batch(e, size) for e in elements_of(x)])
end

"`values`, of which those that are `batched` have the batch axis, with it wherever it is `needed`."
widened(values::Vector{Traced}, batched::Mask, needed::Mask, size::Int) =
    Traced[needed[i] && !batched[i] ? repeat_over_batch(x, size) : x for (i, x) in enumerate(values)]

all_batched((; size, args, batched)::Batching) = widened(args, batched, fill(true, length(args)), size)

"A batched `x` with axes of size 1 after the batch axis, to broadcast as an array of `rank` would."
function aligned(x::Traced, rank::Int)
    shape = shape_of(x)
    return reshape(x, [shape[1]; ones(Int, rank + 1 - length(shape)); shape[2:end]])
end

function batch_elementwise(builder::Builder, (; statement, args, batched)::Batching)
    rank = length((statement.type::ArrayType).shape)
    operands = Traced[batched[i] ? aligned(args[i], rank) : args[i] for i in eachindex(args)]
    return emit(builder, statement.op, operands, statement.params)
end

function batch_broadcast(::Builder, (; statement, size, args)::Batching)
    shape = (statement.type::ArrayType).shape
    return broadcast_to(aligned(args[1], length(shape)), [size; shape])
end

"The position in the batch becomes one more index, unless all members read one array."
function batch_indexing(builder::Builder, batching::Batching)
    batching.statement.op === :gather && !batching.batched[1] && return emit(builder, :gather, batching.args)
    args = all_batched(batching)
    indices = elements_of(args[2])
    shape = shape_of(first(indices))
    member = broadcast_to(aligned(iota(builder, batching.size), length(shape) - 1), shape)
    args[2] = make_tuple(builder, pushfirst!(indices, member))
    return emit(builder, batching.statement.op, args)
end

"Against a shared matrix, a batch of products is one large product."
function batch_product(builder::Builder, batching::Batching)
    (; statement, size, batched), (a, b) = batching, batching.args
    function times_shared(many::Traced, shared::Traced)
        (_, rows, inner), columns = shape_of(many), last(shape_of(shared))
        product = emit(builder, statement.op, [reshape(many, [size * rows, inner]), shared])
        return reshape(product, [size, rows, columns])
    end
    if all(batched) || length((statement.type::ArrayType).shape) > 2
        return emit(builder, statement.op, all_batched(batching))
    end
    batched[1] && return times_shared(a, b)
    return transpose_matrices(times_shared(transpose_matrices(b), transpose_matrices(a)))
end

"A shared matrix is factorised once, for the right-hand sides of all members side by side."
function batch_solve(builder::Builder, batching::Batching)
    (; statement, size, batched), (a, b) = batching, batching.args
    batched[1] && return emit(builder, statement.op, all_batched(batching), statement.params)
    shape = shape_of(b)
    rank = length(shape)
    beside = permute(b, [1:rank-2; 0; rank - 1])
    columns = reshape(beside, [shape[2:end-1]; size * shape[end]])
    solved = emit(builder, statement.op, [a, columns], statement.params)
    return permute(reshape(solved, shape_of(beside)), [rank - 2; 0:rank-3; rank - 1])
end

const BATCH_RULES = Dict{Symbol,Function}(
    :broadcast_to => batch_broadcast,
    :matmul => batch_product, :chain_matmul => batch_product,
    :solve => batch_solve, :chain_solve => batch_solve,
    :gather => batch_indexing, :scatter => batch_indexing, :scatter_add => batch_indexing,
)

"Other primitives work on their last axes and take any leading ones; the type check confirms it."
function batch_statement(builder::Builder, batching::Batching)
    (; op, params, type, source) = batching.statement
    result = if is_elementwise(op)
        batch_elementwise(builder, batching)
    elseif is_control(batching.statement)
        CONTROL_RULES[op].batch(builder, batching)::Traced
    elseif haskey(BATCH_RULES, op)
        BATCH_RULES[op](builder, batching)::Traced
    else
        haskey(BATCHED_PARAMS, op) && (params = BATCHED_PARAMS[op](batching.size, params...))
        emit(builder, op, all_batched(batching), params)
    end
    result.type == batched_type(type, batching.size) ||
        throw(ProgramError(:no_rule, "$op has no rule for batches.", source))
    return result
end

"Add the statements of an optimised `program`, with the batch axis on those that are `batched`."
function batch_statements!(
    builder::Builder, program::Program, batched::Mask, size::Int, inputs::Vector{Traced}; keep_shared_guards::Bool,
)
    values, caller = similar(inputs, length(program.statements)), builder.source
    for (position, statement) in enumerate(program.statements)
        builder.source = statement.source
        statement.op === :guard && !batched[position] && !keep_shared_guards && continue
        args, flags = operands(builder, statement, values), Bool[id != ZERO && batched[id] for id in statement.args]
        values[position] = statement.op === :input ? inputs[position] :
                           batched[position] ? batch_statement(builder, Batching(statement, size, args, flags)) :
                           emit(builder, statement.op, args, statement.params)
    end
    builder.source = caller
    return values
end

"""
Add `program` for a batch of `size`, along the first axis of its first `count` inputs. Guards on
values that the whole batch shares are left to whoever traced the program.
"""
function batch!(builder::Builder, program::Program, count::Int, size::Int, inputs::Vector{Traced})
    program = optimise(program)
    batched = dependent_statements(program, Bool[i <= count for i in eachindex(inputs)], false)
    values = batch_statements!(builder, program, batched, size, inputs; keep_shared_guards=false)
    program.output == ZERO && return symbolic_zero(builder, batched_type(program.output_type, size))
    return batched[program.output] ? values[program.output] : repeat_over_batch(values[program.output], size)
end

"The program of a control statement, with the batch axis on the inputs and the outputs that vary."
function batched_subprogram(program::Program, inputs_vary::Mask, outputs_vary::Mask, size::Int)
    program = optimise(program)
    batched, output = dependent_statements(program, inputs_vary, false), program.statements[program.output]
    types = IRType[inputs_vary[i] ? batched_type(t, size) : t for (i, t) in enumerate(input_types(program))]
    return subprogram(types, output.source) do builder, inputs
        values = batch_statements!(builder, program, batched, size, inputs; keep_shared_guards=true)
        widened(operands(builder, output, values), Bool[id != ZERO && batched[id] for id in output.args], outputs_vary, size)
    end
end
