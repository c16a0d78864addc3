# Gradients against finite differences.

"Beyond this many elements, an array is checked at a sample of them and along a random direction."
const MAX_CHECKED = 200

"`f` as a function of the floats in its arguments. A complex leaf is two, its real and its imaginary part."
struct OfLeaves <: Function
    f::Any
    tree::Tree
    is_complex::Vector{Bool}
end

function (of::OfLeaves)(parts...)
    leaves, at = Any[], 0
    for is_complex in of.is_complex
        push!(leaves, is_complex ? complex.(parts[at+1], parts[at+2]) : parts[at+1])
        at += 1 + is_complex
    end
    return of.f(arguments_from(of.tree, leaves)...)
end

arguments_from(tree::Tree, leaves::Vector{Any}) = (assemble_all(tree, leaves)...,)
float_leaves(x) = (flatten(x, is_differentiable)[1]...,)

add_rule((tape, call) -> tuple_of(tape, assemble_all(call[2], elements_in(tape, call[3]))), (arguments_from,))
add_rule((tape, call) -> tuple_of(tape, flatten(call[2], is_differentiable)[1]), (float_leaves,))

"A weighted sum of the floats that `f` returns."
struct Weighted <: Function
    f::Any
    weights::Vector{Any}
end

function (of::Weighted)(leaves...)
    total, results = 0.0, float_leaves(of.f(leaves...))
    for i in 1:length(results)
        total += real(sum(results[i] .* of.weights[i]))
    end
    return total
end

struct GradientOf <: Function
    f::Any
end
(of::GradientOf)(leaves...) = map((g, x) -> g isa ZeroTangent ? zero(x) : g, grad(of.f, leaves...)[2], leaves)

"""
    check_grads(f, args...; order=1)

Compare the derivatives of `f` at `args`, up to `order`, with finite differences. Every float in
`args` is checked, and other values are held fixed; `f` may return any tree of arrays. Returns
`true`, or throws an `AssertionError` that names the worst element.

```julia-repl
julia> check_grads(x -> sin.(x) ./ sum(x), [1.0, 2.0]; order=2)
true
```
"""
check_grads(f, args...; order::Int=1) = untraced(compare_with_differences, Any[f, args...], order)

function compare_with_differences(call::Vector{Any}, order::Int)
    given, tree = flatten_all(call[2:end], is_differentiable)
    isempty(given) && throw(ArgumentError("There are no floats among the arguments. Convert them with `float`."))
    order >= 1 || throw(ArgumentError("check_grads needs an order of at least 1."))
    g, leaves, names, rng = OfLeaves(call[1], tree, Bool[eltype(x) <: Complex for x in given]), Any[], String[], Xoshiro(0)
    for (x, name) in zip(given, leaf_paths(tree, "args"))
        eltype(x) <: Complex ? (push!(leaves, real.(x), imag.(x)); push!(names, "real($name)", "imag($name)")) : (push!(leaves, x); push!(names, name))
    end
    point = nodes_of(leaves)
    at(nodes::Vector{Node}) = Any[value_of(nodes[i], leaves[i] isa Number) for i in eachindex(nodes)]
    # In Float64, where differences are accurate, if the function takes that.
    wide = Node[with_dtype(node, Float64) for node in point]
    try
        any(node -> node.type.dtype === Float32, point) && g(at(wide)...)
    catch error
        error isa Union{MethodError,TypeError} ? (wide = point) : rethrow()
    end
    for level in 1:order
        outputs = nodes_of(flatten(g(at(wide)...), is_differentiable)[1])
        isempty(outputs) && throw(ArgumentError("The function returned no floats, so there is nothing to check."))
        draw(y::Node) = 0.5 .+ rand(rng, y.type.dtype <: Complex ? ComplexF64 : Float64, y.type.shape...)
        scalar = Weighted(g, Any[length(outputs) == 1 && y.type == ArrayType(Float64, Int[]) ? 1.0 : draw(y) for y in outputs])
        g = GradientOf(scalar)
        rounding(nodes::Vector{Node}) = any(node -> IR.real_dtype(node.type.dtype) === Float32, nodes) ? Float64(eps(Float32)) : eps()
        excess, message, base = 1.0, "", wide
        for (i, gradient) in enumerate(g(at(point)...))
            (; dtype, shape) = base[i].type
            moved_to(x::Vector{Float64}) = Float64(scalar(at(setindex!(copy(base), constant(convert(Vector{dtype}, x), shape), i))...))::Float64
            claimed = with_dtype(node_of(gradient), Float64).value
            found = worst_element(moved_to, with_dtype(base[i], Float64), claimed, rounding([outputs; base]), rounding([outputs; point]), rng)
            found[1] > excess && ((excess, message) = (found[1], names[i] * found[2]))
        end
        excess > 1 && throw(AssertionError("derivative of order $level is wrong for $message"))
    end
    return true
end

"By how many times its tolerance `gradient` is off at worst, and where. `f` has the rounding `epsilon`."
function worst_element(f, at::Node, gradient::Vector{Float64}, epsilon::Float64, precision::Float64, rng::Xoshiro)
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
