# `checkpoint(operands...; program)` is the output of `program`. Its gradient computes the values
# inside again, so that none of them has to be kept.

checkpoint_type(operands::Vector{IRType}, params::Vector{Any}) =
    (check_subprogram(params[1], operands); (params[1]::Program).output_type)

"`x` under another name. What is computed from it is not shared with what was computed from `x`."
@primitive barrier(x::ArrayType, name::Int) = x
@diffrule barrier(x, name) x dy

function checkpoint_gradients(builder::Builder, args::Vector{Traced}, params::Vector{Any}, wanted::Mask, dy::TupleTangent)
    name = length(builder.statements)
    return gradients!(builder, params[1], wanted, dy, Traced[barrier(x, name) for x in args])
end

function batch_checkpoint(builder::Builder, (; statement, size, args, batched)::Batching)
    program = statement.params[1]::Program
    varies = dependent_outputs(program, batched, false)
    results = elements_of(emit(builder, :checkpoint, args, Any[batched_subprogram(program, batched, varies, size)]))
    return make_tuple(builder, Traced[varies[i] ? y : repeat_over_batch(y, size) for (i, y) in enumerate(results)])
end

settle_checkpoint(builder::Builder, args::Vector{Traced}, params::Vector{Any}) =
    rebuild!(settle_statement, builder, optimise(params[1]), args)

declare_control(:checkpoint, checkpoint_type, Program;
    gradients=checkpoint_gradients, batch=batch_checkpoint, settle=settle_checkpoint)
