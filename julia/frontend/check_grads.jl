# Gradients against finite differences.

"Beyond this many elements, an array is checked at a sample of them and along a random direction."
const MAX_CHECKED = 200

"`f` as a function of the floats in its arguments."
struct OfLeaves <: Function
    f::Any
    tree::Tree
end
@nospecializeinfer (of::OfLeaves)(@nospecialize(leaves...)) = invokelatest(of.f, assemble(of.tree, Any[leaves...])...)

"A weighted sum of the floats that `f` returns."
struct Weighted <: Function
    f::Any
    weights::Vector{Any}
end
@nospecializeinfer function (of::Weighted)(@nospecialize(leaves...))
    total = 0.0
    for (weight, y) in zip(of.weights, flatten(of.f(leaves...), is_differentiable)[1])
        total += y isa Number ? weight * y : sum(as_array(node_of(y)) .* weight)
    end
    return total
end

struct GradientOf <: Function
    f::Any
end
@nospecializeinfer (of::GradientOf)(@nospecialize(leaves...)) =
    (Any[g isa ZeroTangent ? zero(x) : g for (g, x) in zip(grad(of.f, leaves...)[2], leaves)]...,)

"""
    check_grads(f, args...; order=1)

Compare the derivatives of `f` at `args`, up to `order`, with finite differences. Every float in
`args` is checked, and other values are held fixed; `f` may return any tree of arrays. Returns
`true`, or throws an `AssertionError` that names the worst element.

```julia
check_grads(x -> sin.(x) ./ sum(x), rand(3); order=2)
```
"""
@nospecializeinfer function check_grads(@nospecialize(f), @nospecialize(args...); order::Int=1)
    leaves, tree = flatten(args, is_differentiable)
    isempty(leaves) && throw(ArgumentError("There are no floats among the arguments. Convert them with `float`."))
    order >= 1 || throw(ArgumentError("check_grads needs an order of at least 1."))
    point, names, rng = Node[node_of(leaf) for leaf in leaves], leaf_paths(tree, "args"), Xoshiro(0)
    at(nodes::Vector{Node}) = Any[plain_value(node, leaf isa Number) for (node, leaf) in zip(nodes, leaves)]
    # In Float64, where differences are accurate.
    wide = Node[with_dtype(node, Float64) for node in point]
    g = OfLeaves(f, tree)
    for level in 1:order
        outputs = Node[node_of(y) for y in flatten(g(at(wide)...), is_differentiable)[1]]
        isempty(outputs) && throw(ArgumentError("The function returned no floats, so there is nothing to check."))
        weight(y::Node) = isempty(y.type.shape) ? (length(outputs) == 1 ? 1.0 : 0.5 + rand(rng)) : 0.5 .+ rand(rng, y.type.shape...)
        scalar = Weighted(g, Any[weight(y) for y in outputs])
        g = GradientOf(scalar)
        rounding(nodes::Vector{Node}) = any(node -> node.type.dtype === Float32, nodes) ? Float64(eps(Float32)) : eps()
        excess, message = 1.0, ""
        for (i, gradient) in enumerate(g(at(point)...))
            moved_to(x::Vector{Float64}) = Float64(scalar(at(setindex!(copy(wide), constant(x, wide[i].type.shape), i))...))::Float64
            found = worst_element(moved_to, wide[i], with_dtype(node_of(gradient), Float64).value, rounding(outputs), rounding([outputs; point]), rng)
            found[1] > excess && ((excess, message) = (found[1], names[i] * found[2]))
        end
        excess > 1 && throw(AssertionError("derivative of order $level is wrong for $message"))
    end
    return true
end

"By how many times its tolerance `gradient` is off at worst, and where. `f` has the rounding `epsilon`."
function worst_element(@nospecialize(f), at::Node, gradient::Vector{Float64}, epsilon::Float64, precision::Float64, rng::Xoshiro)
    x, shape = at.value::Vector{Float64}, at.type.shape
    slack = 100 * precision * maximum(g -> isfinite(g) ? abs(g) : 0.0, gradient; init=0.0)
    function compare(direction::Vector{Float64}, label::String)
        moving = findall(!iszero, direction)
        claimed = sum(i -> gradient[i] * direction[i], moving)
        misses = map(slopes(distance -> f(x + distance * direction)::Float64, maximum(i -> abs(x[i]), moving), epsilon)) do (slope, error)
            excess = abs(claimed - slope) / (error + slack + precision^0.4 * abs(slope) + 1e-300)
            (isfinite(claimed + slope + error) ? excess : Inf, slope)
        end
        excess, slope = minimum(misses)
        return excess, "$label: pyjdiff gives $claimed, finite differences $slope"
    end
    worst = (0.0, "")
    for i in first(randperm(rng, length(x)), MAX_CHECKED)
        index = Int[(i - 1) ÷ prod(shape[1:axis-1]) % shape[axis] + 1 for axis in eachindex(shape)]
        worst = max(worst, compare(setindex!(zero(x), 1, i), isempty(shape) ? "" : string(index)))
    end
    return length(x) > MAX_CHECKED && worst[1] <= 1 ? max(worst, compare(randn(rng, length(x)), ", along a random direction")) : worst
end

"Central differences at 0 with a step for a variable of order 1 and one for its own `size`, and a bound on their rounding."
function slopes(f::Function, size::Float64, epsilon::Float64)
    found = map(unique([max(size, 1.0), iszero(size) ? 1.0 : size])) do scale
        step = scale * cbrt(epsilon)
        # The wider step may leave the domain.
        safely(distance) = try f(distance) catch error; error isa DomainError ? NaN : rethrow() end
        far, near = (safely(step), safely(-step)), (safely(step / 2), safely(-step / 2))
        ((8 * (near[1] - near[2]) - (far[1] - far[2])) / 6step, 20 * epsilon * maximum(abs, far) / step)
    end
    usable = filter(pair -> all(isfinite, pair), found)
    isempty(usable) && return found
    least = minimum(last, usable)
    return [(slope, least) for (slope, _) in usable]
end
