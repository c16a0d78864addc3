# `ode(start, from, to, times, shared...; function, slope, ...)` solves y' = slope(t, y, shared...) from
# y(from) = start as far as `to`. It holds y at the `times`, one in each row, and the solver's statistics.
#
# Its gradient is another `ode`, of y and its sensitivities together, so that the solver's error control
# sees both. For more than a few values it is `ode_pullback(operands..., cotangent; ...)`, which solves
# the adjoint equation backwards, and holds the gradients of `start` and of the shared operands. That turns
# back into sensitivities, if they are not too many, where one solve of them serves many cotangents or directions.

struct OdeParams
    callee::Int
    slope::Program
    "The most sensitivities that are solved for at once."
    limit::Int
    "The user's slope, and the one that `slope` differentiates. Both are empty in the user's own solve."
    original::Program
    lower::Program
    "The number of states of each system that has been differentiated, from the user's to `lower`."
    sizes::Ints
    "The shared operands, from 0, for which any of them has been."
    moving::Ints
    "Those for which the last one is."
    moved::Ints
    "Whether the last operands hold the changes of the `moved` ones. If not, each element changes in turn."
    has_directions::Bool
    "For more values than this, one gradient of the user's own solve is by the adjoint equation."
    few::Int
end
param_list(p::OdeParams) = Any[p.callee, p.slope, p.limit, p.original, p.lower, p.sizes, p.moving, p.moved, p.has_directions, p.few]

"How many operands come before the shared ones."
const ODE_OWN = 4
const ODE_STATISTICS = ArrayType(Float64, [3])

"The parameters of a solve that differentiates the first `size` states for the `moved` shared operands."
function differentiating(p::OdeParams, slope::Program, size::Int, moved::Mask, has_directions::Bool)
    original, positions = isempty(p.sizes) ? p.slope : p.original, findall(moved) .- 1
    moving = sort!(union(p.moving, positions))
    return OdeParams(p.callee, slope, p.limit, original, p.slope, [p.sizes; size], moving, positions, has_directions, p.few)
end

function ode_type(operands::Vector{IRType}, slope::Program)
    time = ArrayType(Float64, Int[])
    fits = length(operands) >= ODE_OWN && is_vector(operands[1]) && operands[2] == operands[3] == time && is_vector(operands[4])
    @expect fits "an ode is applied to the wrong types"
    check_subprogram(slope, IRType[time; operands[1]; operands[ODE_OWN+1:end]])
    @expect output_types(slope) == operands[1:1] "the slope of an ode is not like its state"
    return TupleType(IRType[batched_type(operands[1], only(operands[4].shape)), ODE_STATISTICS])
end

@primitive ode(
    operands..., callee::Int, slope::Program, limit::Int, original::Program, lower::Program, sizes::Ints, moving::Ints, moved::Ints,
    has_directions::Bool, few::Int; may_fail, solves=(ODE_OWN, 2), calls=:python,
) = ode_type(operands, slope)

"""
How y changes at each time, with a row for each of the `starts`, which are changes of `start`.
`rates(builder, changes, inputs of the slope, extras)` gives the slopes of those rows.
"""
function solve_changes(
    @nospecialize(rates), args::Vector{Traced}, p::OdeParams, moved::Mask, starts::Traced, extras::Vector{Traced}, has_directions::Bool,
)
    builder, (count, size), steps = starts.builder, shape_of(starts), length_of(args[4])
    operands = [joined([args[1], flattened(starts)], 0); args[2:end]; extras]
    slope = subprogram(types_of([args[2]; operands[1]; operands[ODE_OWN+1:end]]), builder.source) do inner, given
        y, changes = elements_of(split_axis(given[2], 0, [size, count * size]))
        inputs = [given[1]; y; given[3:end-length(extras)]]
        changing = rates(inner, reshape(changes, [count, size]), inputs, given[end-length(extras)+1:end])::Traced
        [joined([only(outputs_of(inner, p.slope, inputs)), flattened(changing)], 0)]
    end
    states = getindex(emit(builder, :ode, operands, param_list(differentiating(p, slope, size, moved, has_directions))), 0)
    return reshape(slice(states, [0, size], [1, 1], [steps, count * size]), [steps, count, size])
end

"`solve_changes` in forward mode. Each `moved` operand has a matrix of `directions`, a row for each of the `starts`."
function changes_along(args::Vector{Traced}, p::OdeParams, slope::Program, moved::Mask, starts::Traced, directions::Vector{Traced})
    return solve_changes(args, p, moved, starts, directions, true) do _, changes, inputs, extras
        rates = over_rows([changes; extras], inputs) do inner, rows, given
            active = [false; true; moved]
            moves = Traced[cast(reshape(row, shape_of(x)), dtype_of(x)) for (row, x) in zip(rows, given[active])]
            forward_mode!(inner, slope, active, [1], moves, given)
        end
        only(rates)
    end
end

"""
The gradients of the `sources`, from the sensitivities to each of their elements. These are scaled by
that element if it is large, or the solver's absolute tolerance would hide them.
"""
function gradients_by_sensitivities(args::Vector{Traced}, p::OdeParams, slope::Program, of_start::Bool, moved::Mask, cotangent::Traced)
    builder, size, parameters = cotangent.builder, length_of(args[1]), args[ODE_OWN+1:end][moved]
    sources = of_start ? [args[1]; parameters] : parameters
    scales = magnitude(joined(map(flattened, sources), 0))
    count = length_of(scales)
    column = reshape(scales, [count, 1])
    starts = symbolic_zero(builder, ArrayType(Float64, [count, size]))
    of_start && (starts = column .* cast(reshape(iota(builder, count), [count, 1]) .== iota(builder, size), Float64))
    changes = if count <= size && !contains_statement(s -> s.op === :host, slope)
        changes_along(args, p, slope, moved, starts, column_blocks(column .* identity_matrix(builder, count), sources))
    else
        solve_changes(args, p, moved, starts, [column], false) do inner, rows, inputs, extras
            blocks = jacobians(inner, slope, [false; true; moved], inputs)
            forcing = joined([zeros_like(blocks[1], [size, of_start ? size : 0]); blocks[2:end]], 1)
            chain_matmul(rows, transpose_matrices(blocks[1])) .+ only(extras) .* transpose_matrices(forcing)
        end
    end
    flat = length_of(cotangent)
    total = chain_matmul(reshape(cotangent, [1, flat]), reshape(permute(changes, [0, 2, 1]), [flat, count])) ./ scales
    return Traced[cast(reshape(g, shape_of(x)), dtype_of(x)) for (g, x) in zip(column_blocks(total, sources), sources)]
end

"The gradients of `start` and of the `moved` operands, from the adjoint equation."
function gradients_by_adjoint(args::Vector{Traced}, p::OdeParams, slope::Program, of_start::Bool, moved::Mask, cotangent::Traced)
    builder = cotangent.builder
    backward = subprogram(IRType[input_types(slope); args[1].type], builder.source) do inner, given
        [joined(map(flattened, vector_gradients(inner, slope, [false; true; moved], given[end], given[1:end-1])), 0)]
    end
    params = Any[param_list(p); of_start; backward; [findall(moved) .- 1]]
    return elements_of(emit(builder, :ode_pullback, [args; cotangent], params))
end

function ode_gradients(builder::Builder, args::Vector{Traced}, wanted::Mask, dy::TupleTangent, params...)
    p, cotangent, tangents = OdeParams(params...), part(dy, 0), spread_tangents(length(args), Int[], Traced[])
    cotangent isa Traced && length_of(cotangent) > 0 || return tangents
    slope, shared = differentiable_part(p.slope, builder.source), args[ODE_OWN+1:end]
    if wanted[4]
        states = getindex(emit(builder, :ode, args, param_list(p)), 0)
        slopes = over_rows((inner, own, given) -> outputs_of(inner, slope, [own; given]), [args[4], states], shared)
        tangents[4] = reduce_sum(chain_multiply.(cotangent, only(slopes)), [1])
    end
    of_start, moved = wanted[1] || wanted[2], Mask(wanted[ODE_OWN+1:end] .& read_inputs(slope)[3:end])
    any(is_complex, shared[moved]) && throw(ProgramError(:no_rule,
        "A solver has no differentiation rule for complex parameters. Pass their real and imaginary parts.", builder.source))
    size = length_of(args[1])
    count = of_start * size + sum(length_of, shared[moved]; init=0)
    count > 0 || return tangents
    is_few = count * size <= p.limit && (count <= p.few || !isempty(p.sizes))
    gradients = is_few ? gradients_by_sensitivities(args, p, slope, of_start, moved, cotangent) :
                gradients_by_adjoint(args, p, slope, of_start, moved, cotangent)
    for (position, gradient) in zip(findall(moved), last(gradients, sum(moved)))
        tangents[ODE_OWN+position] = gradient
    end
    if of_start
        tangents[1] = gradients[1]
        first_slope = only(outputs_of(builder, slope, [args[2]; args[1]; shared]))
        tangents[2] = negative.(reduce_sum(chain_multiply.(gradients[1], first_slope), [0]))
    end
    return tangents
end

@primitive ode_pullback(
    operands..., callee::Int, slope::Program, limit::Int, original::Program, lower::Program, sizes::Ints, moving::Ints, moved::Ints,
    has_directions::Bool, few::Int, of_start::Bool, backward::Program, active::Ints; may_fail, calls=:python,
) = begin
    @expect !isempty(operands) && ode_type(operands[1:end-1], slope).elements[1] == operands[end] "ode_pullback has the wrong cotangent"
    @expect all(i -> 0 <= i < length(operands) - ODE_OWN - 1, active) "ode_pullback has too few operands"
    TupleType(operands[[1; active .+ (ODE_OWN + 1)]])
end

"The program of an `ode_pullback` on operands of these `types` in terms of sensitivities, or `nothing` if they are too many."
function pullback_by_sensitivities(types::Vector{IRType}, params::Vector{Any}, source::Source)
    p, of_start, active = OdeParams(params[1:end-3]...), params[end-2]::Bool, params[end]::Ints
    elements(type::IRType) = prod((type::ArrayType).shape)
    size = elements(types[1])
    (of_start * size + sum(elements, types[active .+ (ODE_OWN + 1)]; init=0)) * size <= p.limit || return nothing
    moved = Bool[i in active for i in 0:length(types)-ODE_OWN-2]
    return subprogram(types, source) do inner, given
        found = gradients_by_sensitivities(given[1:end-1], p, differentiable_part(p.slope, source), of_start, moved, given[end])
        of_start ? found : Traced[symbolic_zero(inner, types[1]); found]
    end
end

function batch_ode_pullback(builder::Builder, batching)
    (; statement, size, args, batched) = batching
    (size <= 1 || any(batched[1:end-1])) && return batch_by_scan(builder, batching)
    types = IRType[types_of(args[1:end-1]); row_type(args[end].type)]
    program = pullback_by_sensitivities(types, Any[statement.params...], statement.source)
    program === nothing && return batch_by_scan(builder, batching)
    all_vary = fill(true, length(output_types(program)))
    return make_tuple(builder, outputs_of(builder, batched_subprogram(program, batched, all_vary, size), map(instantiate, args)))
end

"With too many sensitivities, it is as for `while_pullback`: `dy ⋅ Jᵀc` is `c ⋅ J dy`, and `J dy` is an `ode` again."
function ode_pullback_gradients(builder::Builder, args::Vector{Traced}, wanted::Mask, dy::TupleTangent, params...)
    program = pullback_by_sensitivities(IRType[x.type for x in args], Any[params...], builder.source)
    program === nothing || return gradients!(builder, program, wanted, dy, args)
    p, active, count = OdeParams(params[1:end-3]...), params[end]::Ints, length(args) - 1
    moved = Bool[i in active for i in 0:count-ODE_OWN-1]
    types = types_of(args[[1; active .+ (ODE_OWN + 1)]])
    inputs = [args[1:count]; parts_at(builder, dy, collect(eachindex(types)), types)]
    forward = subprogram(types_of(inputs), builder.source) do _, given
        moves = map(flattened, given[count+1:end])
        # The solver's absolute tolerance suits a direction whose largest element is 1.
        largest = stop_gradient(reduce_max(abs.(joined(moves, 0)), [0]))
        scale = ifelse.(largest .== 0, 1, largest)
        rows = Traced[reshape(move ./ scale, [1, length_of(move)]) for move in moves]
        changes = changes_along(given[1:count], p, differentiable_part(p.slope, builder.source), moved, rows[1], rows[2:end])
        [scale .* reshape(changes, shape_of(args[end]))]
    end
    of_values = Bool[i <= count && wanted[i] for i in eachindex(inputs)]
    tangents = gradients!(builder, forward, of_values, tangent_at([1], args[end:end]), inputs)
    return Tangent[tangents[1:count]; only(outputs_of(builder, forward, inputs))]
end

set_host_rules(:ode, ode_gradients)
set_rules(:ode_pullback; gradients=ode_pullback_gradients, batch=batch_ode_pullback, finalise=FinaliseOnHost(:ode_pullback))
