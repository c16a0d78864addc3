# `nest(inputs...; code)` runs loops and branches that were captured from the user's own.
#
# `nest_pullback(inputs..., cotangents...; code, forward, backward, wanted, seeded)` gives the gradients of
# the `wanted` inputs from those of the `seeded` outputs (both from 0), by running the two sweeps of `code`.

@primitive nest(operands..., code::Code; may_fail, switches, loops=:conditional) = begin
    @expect operands == code.inputs "a nest is applied to the wrong types"
    TupleType(code.outputs)
end

@primitive nest_pullback(
    operands..., code::Code, forward::Code, backward::Code, wanted::Ints, seeded::Ints; may_fail, switches, loops=:conditional,
) = begin
    count = length(code.inputs)
    @expect forward.inputs == code.inputs && forward.outputs == code.outputs "a forward sweep has the wrong types"
    @expect all(i -> 0 <= i < count, wanted) && all(i -> 0 <= i < length(code.outputs), seeded) "a reverse sweep has no such array"
    @expect operands == backward.inputs == [code.inputs; code.outputs[seeded.+1]] "nest_pullback is applied to the wrong types"
    @expect backward.outputs == code.inputs[wanted.+1] "a reverse sweep has the wrong types"
    TupleType(backward.outputs)
end

function nest_gradients(builder::Builder, args::Vector{Traced}, is_wanted::Mask, dy::TupleTangent, code::Code)
    wanted, seeded = findall(is_wanted), seeded_positions(dy)
    isempty(wanted) && return spread_tangents(length(args), wanted, Traced[])
    operands, params = [args; Traced[part(dy, i - 1) for i in seeded]], Any[code, sweeps(code, wanted, seeded)..., wanted.-1, seeded.-1]
    return spread_tangents(length(args), wanted, elements_of(emit(builder, :nest_pullback, operands, params)))
end

"`dy ⋅ Jᵀc` is `c ⋅ J dy`, and `J dy` is a nest again. So these two primitives serve every order."
function nest_pullback_gradients(
    builder::Builder, args::Vector{Traced}, is_wanted::Mask, dy::TupleTangent, code::Code, ::Code, backward::Code, wanted::Ints, seeded::Ints,
)
    count, tangent = length(code.inputs), tangent_code(code, wanted .+ 1, seeded .+ 1)
    inputs = [args[1:count]; parts_at(builder, dy, collect(eachindex(wanted)), backward.outputs)]
    forward = subprogram((inner, given) -> elements_of(emit(inner, :nest, given, Any[tangent])), types_of(inputs), builder.source)
    of_values = Bool[i <= count && is_wanted[i] for i in eachindex(inputs)]
    tangents = gradients!(builder, forward, of_values, tangent_at(collect(eachindex(seeded)), args[count+1:end]), inputs)
    return Tangent[tangents[1:count]; Tangent[to_tangent(change) for change in outputs_of(builder, forward, inputs)]]
end

# A nest stays whole, so that the executor can tell that it is the one whose gradient is taken.
whole(used::Mask, inputs::Vector{IRType}, params::Vector{Any}) = Narrowed(fill(true, length(inputs)), fill(true, length(used)), params)

set_rules(:nest; gradients=nest_gradients, batch=batch_by_scan, narrow=(used, code) -> whole(used, code.inputs, Any[code]))
set_rules(
    :nest_pullback; gradients=nest_pullback_gradients, batch=batch_by_scan,
    narrow=(used, params...) -> whole(used, params[3].inputs, Any[params...]),
)
