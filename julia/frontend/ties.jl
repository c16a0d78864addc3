# The derivative of the operations that ran is wrong where the code has a tie and the function has
# none. So after a tie the derivative is taken beside the point too, and a mismatch is refused.

"The relative size of a step beside the point."
step_size(nodes::Vector{Node}) = any(node -> IR.real_dtype(node.type.dtype) === Float32, nodes) ? 1e-3 : 1e-5

"The `nodes`, moved so many `times` in a direction that has nothing special about it."
function moved(nodes::Vector{Node}, times::Int)
    rng, step, count = Xoshiro(0), times * step_size(nodes), length(nodes)
    direction(type::ArrayType) = convert(Vector{type.dtype}, step .* (0.5 .+ rand(rng, type.dtype <: Complex ? ComplexF64 : Float64, prod(type.shape))))
    return computed(Node[nodes; Node[constant(direction(node.type), node.type.shape) for node in nodes]]) do _, xs
        sizes = Traced[abs.(stop_gradient(x)) for x in xs[1:count]]
        Traced[xs[i] .+ xs[count+i] .* ifelse.(sizes[i] .== 0, 1, sizes[i]) for i in 1:count]
    end
end

"""
Note the first tie of `call`. A replayed program is guarded: it holds where there are no ties, or else where
just as many stay ties beside the point, since then their sides do not move apart.
"""
function look_for_ties(call::Recording, ties::Ties)
    tape, count = tape_for(call.operands), length(leaf_trees(call.arguments))
    is_replayed = tape !== nothing && tape.replayed
    found = counting_program(call.program, count, !is_replayed)
    found === nothing && return
    program, sources = found
    counted(operands::Vector{Node}) = only(dense_outputs(program, is_replayed ? operands : Node[constant(x.value, x.type.shape) for x in operands]))
    counts = counted(call.operands)
    first = findfirst(!iszero, counts.value::Ints)
    first === nothing || ties.first !== nothing || (ties.first = sources[first])
    is_replayed || return
    first === nothing && return guard_against(operand_on(tape, counts) .!= 0)
    beside = try
        counted([moved(call.operands[1:count], 1); call.operands[count+1:end]])
    catch error
        error isa ProgramError && error.kind === :guard ? nothing : rethrow()
    end
    beside !== nothing && beside.value == counts.value && all(<(NEAR_WEIGHT), counts.value::Ints) || return ties.is_fleeting = true
    here = operand_on(tape, counts)
    guard_against((here .!= operand_on(tape, beside)) .| (NEAR_WEIGHT .<= here))
end

"The floats of a tree in one vector."
floats_in(tree) = floats_of(nodes_of(flatten(tree, is_differentiable)[1]))

function floats_of(nodes::Vector{Node})
    floats = Float64[]
    foreach(node -> append!(floats, node.type.dtype <: Complex ? reinterpret(IR.real_dtype(node.type.dtype), node.value) : node.value), nodes)
    return floats
end

"`floats_in` a derivative, with zeros for a `ZeroTangent` where a derivative `like` it has numbers."
function derivative_floats(derivative, like)
    derivative isa ZeroTangent && return zero(floats_in(like))
    derivative isa Union{Tuple,NamedTuple,AbstractDict} || (derivative isa Array && !(eltype(derivative) <: Number)) || return floats_in(derivative)
    floats = Float64[]
    for key in keys(derivative)
        append!(floats, derivative_floats(derivative[key], like isa ZeroTangent ? like : like[key]))
    end
    return floats
end

"""
`transform(recording, extra)` of a `call`, which is a function and its arguments. That is a value and its derivative,
unless a tie makes it wrong.
"""
function across_ties(transform::Function, call::Vector{Any}, extra=nothing)::Vector{Any}
    parent = current_tape()
    if parent !== nothing && parent.ties.is_checked
        parent.ties.is_nested = true
        return transform(linearise(call, parent.ties), extra)
    end
    ties, draws = Ties(; is_checked=true), copy(Random.default_rng())
    outcome = transform(linearise(call, ties), extra)::Vector{Any}
    ties.first === nothing && ties.special_cases == 0 && return outcome
    rerun = Rerun(transform, plain_values(call), plain(extra), draws, invokelatest(state_of, plain_values(call)), Ref(false))
    parent === nothing && return checked_beside(rerun, outcome, ties)
    ties.special_cases == 0 || refuse(
        "`iszero` or `isone` picks a special case here, whose derivative may not be the function's. Inside `trace` or a " *
        "trace of Python's that cannot be checked. Take this derivative outside, or give its function a rule with @diffrule.",
        something(ties.first, user_source()))
    again = untraced(rerun, Ties(; is_checked=true))
    again === nothing || untraced(checked_beside, rerun, again[1:2], ties)
    ties.is_fleeting && (replay = REPLAY[]) !== nothing && (replay.is_at_tie = true)
    return outcome
end

"The state and the logs that `call` can reach. None if an object holds a pointer, since that could not be put back."
function state_of(call::Vector{Any})
    logs, snapshot = reach_of(call).logs, Snapshot()
    reach = reach_of(append!(copy(call), Any[global_value(name) for name in logs]))
    append!(reach.variables, logs)
    isempty(reach.pointers) && add_state!(snapshot, reach)
    return snapshot
end

"A `transform` of a `call`, and the random numbers with which it first ran."
struct Rerun
    transform::Function
    call::Vector{Any}
    extra::Any
    draws::Xoshiro
    "What the first call has left, which is put back after each other one."
    state::Snapshot
    changes_state::Base.RefValue{Bool}
end

"The value, the derivative, the derivative `sampled`, and the floats of the point; or `nothing` outside the function's domain."
function (rerun::Rerun)(ties::Ties)
    now = copy(Random.default_rng())
    copy!(Random.default_rng(), rerun.draws)
    try
        recording = linearise(rerun.call, ties)
        value, derivative = rerun.transform(recording, rerun.extra)
        return Any[value, derivative, sampled(derivative), floats_of(inputs_of(recording))]
    catch error
        # If only a special case can be traced, its derivative is not the function's.
        is_refusal = error isa ProgramError && error.kind === :no_rule && (any(ties.skipped) || ties.shift != 0)
        return is_refusal || error isa InterruptException ? rethrow() : nothing
    finally
        rerun.changes_state[] |= !invokelatest(is_unchanged, rerun.state)
        invokelatest(undo!, rerun.state, now)
    end
end

run_beside(rerun::Rerun, shift::Int) = rerun(Ties(; is_checked=true, shift))

"`outcome`, or that of the general path, once the derivatives beside the point bear it out. A gradient must also fit the values there."
function checked_beside(rerun::Rerun, outcome::Vector{Any}, ties::Ties)::Vector{Any}
    above, below = run_beside(rerun, 1), run_beside(rerun, -1)
    again = rerun.changes_state[] ? rerun(Ties(; is_checked=true)) : nothing
    if again !== nothing && !isequal(floats_in((again[1], again[3])), floats_in((outcome[1], sampled(outcome[2]))))
        # The state has moved on, so the derivatives beside the point can be compared only with a later one.
        ties.special_cases == 0 || refuse(
            "`iszero` or `isone` picks a special case here, and the function gives another result when it is called again to check that. " *
            "Draw its random numbers, or change its state, outside it.", something(ties.first, user_source()))
        checked_beside(rerun, again[1:2], ties, above, below)
        return outcome
    end
    return checked_beside(rerun, outcome, ties, above, below)
end

function checked_beside(rerun::Rerun, outcome::Vector{Any}, ties::Ties, above, below)::Vector{Any}
    tie, step = something(ties.first, user_source()), step_size(nodes_of(flatten_all(rerun.call[2:end], is_differentiable)[1]))
    ties.special_cases == 0 || (outcome = without_special_cases(rerun, outcome, ties, filter!(!isnothing, Any[above, below]), 100step^2))
    near, far = above === nothing ? (below, run_beside(rerun, -2)) : (above, run_beside(rerun, 2))
    (near === nothing || far === nothing) && return outcome
    at, one, two, other = map(derivative_floats, Any[sampled(outcome[2]), near[3], far[3], something(below, near)[3]], fill!(Vector{Any}(undef, 4), near[3]))
    allequal(length, (at, one, two, other)) || return outcome
    # The value of a nested transform is a derivative too, and as doubtful.
    value = ties.is_nested ? Float64[] : floats_in(outcome[1])
    # The conventions hold at a jump, and at a true kink, whose sides disagree.
    first, second = floats_in(near[1]), floats_in(far[1])
    is_jump = !isempty(value) && allequal(length, (value, first, second)) && norm(value - first) > 100 * norm(first - second) + step * norm(first)
    spread, miss = max(norm(one - two), norm(one - other)), norm(one - at)
    !is_jump && miss > 100 * spread + 100 * step * norm(one) && refuse(
        "The code has a tie at this point, and the derivative beside the point differs from that of the operations that ran. " *
        "Write this step so that it needs no special case here, or give its function a rule with @diffrule.", tie)
    rerun.transform === value_and_gradients && above !== nothing && !ties.is_nested && length(one) == length(near[4]) || return outcome
    claimed, secant = dot(one + two, far[4] - near[4]) / 2, far[1] - near[1]
    rounding = 1000 * eps(typeof(near[1])) * abs(near[1])
    abs(claimed - secant) > 0.2 * max(abs(claimed), abs(secant)) + rounding && spread <= 0.01 * norm(one) && refuse(
        "The answer is reached through this comparison, by steps that no gradient passes through. Give the search a rule with @diffrule.", tie)
    return outcome
end

"The most calls that are spent on finding which special cases can be skipped."
const MAX_TRIALS = 200

"""
The outcome with as many special cases skipped as leave the same value in each function that met one.
But `outcome` stands if the derivatives on the `sides` show that its cases hold there too.
"""
function without_special_cases(rerun::Rerun, outcome::Vector{Any}, ties::Ties, sides::Vector{Any}, rtol::Float64)::Vector{Any}
    first = sampled(outcome[2])
    best, skipped, count, stride, trials = Any[outcome..., first], Bool[], ties.special_cases, ties.special_cases, 0
    # Some are needed, as before a division. Bisection finds them in the order in which they are met.
    while length(skipped) < count
        (trials += 1) <= MAX_TRIALS || refuse(
            "`iszero` or `isone` picks too many special cases to find which of them hide a part of the derivative. " *
            "Write `x == 0` where the value depends on the case.", something(ties.first, user_source()))
        trial = Ties(; is_checked=true, skipped=[skipped; fill(true, stride)])
        found = rerun(trial)
        if found !== nothing && has_same_results(trial, ties, rtol) && is_as_finite(found[3], first)
            best, skipped, count, stride = found, trial.skipped, trial.special_cases, 2stride
        else
            stride == 1 ? push!(skipped, false) : stride = cld(stride, 2)
        end
    end
    special, general, beside... = map(Base.Fix2(derivative_floats, best[3]), Any[first, best[3], Any[side[3] for side in sides]...])
    middle = !isempty(sides) && allequal(length, (general, beside...)) ? sum(beside) / length(sides) : general
    return 100 * norm(middle - special) < norm(middle - general) ? outcome : Any[ties.is_nested ? best[1] : outcome[1], best[2]]
end

has_same_results(a::Ties, b::Ties, rtol::Float64) =
    map(length, a.results) == map(length, b.results) && all(map((x, y) -> isapprox(x, y; rtol, nans=true), a.results, b.results))

"Whether `derivative` is finite wherever the `other` one is."
function is_as_finite(derivative, other)
    own, others = derivative_floats(derivative, derivative), derivative_floats(other, derivative)
    return length(own) == length(others) && all(isfinite.(own) .>= isfinite.(others))
end
