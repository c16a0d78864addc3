# What the front end is compared with: the same function on plain values, and its finite differences.

const RNG = Xoshiro(0)

sample(dims...) = 0.5 .+ rand(RNG, dims...)

flat(x::Union{Tuple,NamedTuple}) = reduce(vcat, Any[flat(part) for part in x])
flat(@nospecialize(x)) = Float64[v for v in vec(collect(x))]

"Check the value, the gradient, and a replay of the program at another point, for arrays `args`."
function agrees(@nospecialize(f), args::Vector{Any})
    plainly(point) = f(deepcopy(point)...)
    expected = plainly(args)
    value, pullback = vjp(f, args...)
    size(value) == size(expected) && flat(value) ≈ flat(expected) || error("the value is $value, not $expected")
    weights = value isa Number ? 1.3 : sample(size(value)...)
    for (i, gradient) in enumerate(pullback(weights)), k in eachindex(args[i])
        moved(step) = (point = deepcopy(args); point[i][k] += step; dot(flat(weights), flat(plainly(point))))
        slope, claimed = (moved(1e-6) - moved(-1e-6)) / 2e-6, gradient isa ZeroTangent ? 0.0 : gradient[k]
        isapprox(claimed, slope; atol=1e-6, rtol=1e-5) || error("the gradient of argument $i at $k is $claimed, not $slope")
    end
    # Near enough to take the same branches.
    nearby = Any[reshape(flat(x) + 1e-5 * sample(length(x)), size(x)) for x in args]
    replayed = trace(f, args...)(nearby...)
    isapprox(flat(replayed), flat(plainly(nearby)); rtol=1e-10) || error("the program gives $replayed, not $(plainly(nearby))")
    return true
end

"Check each expression of a block as a function of the arrays `names`."
macro agree(names, block)
    cases = [:(@test agrees($names -> $line, Any[$(names.args...)])) for line in Base.remove_linenums!(block).args]
    return esc(Expr(:block, cases...))
end

statements(@nospecialize(f), @nospecialize(args...)) = filter(!=(:literal), ops(trace(f, args...).program))
