# Forty functions, as users of Enzyme and Mooncake write them, against plain Julia and finite differences.
#
#     julia --project checks/julia_functions.jl [NAME...]
#
# Prints a line for each, and fails if one is wrong or more than two are not right.

using PyJDiff
using LinearAlgebra, Random, SparseArrays, Statistics

const CASES = Pair{Function,Int}[]

"Defines a function of a vector of `n` numbers, and lists it."
macro case(n, definition)
    return :(push!(CASES, $(esc(definition)) => $n))
end

# Kernels that work in place

struct HeatCache{T}
    u::Vector{T}
    du::Vector{T}
end

function laplacian!(du, u, k)
    @inbounds @simd for i in 2:length(u)-1
        du[i] = k * (u[i-1] - 2u[i] + u[i+1])
    end
    return nothing
end

@case 50 function heat(x)
    cache = HeatCache(copy(x), zero(x))
    for _ in 1:1000
        laplacian!(cache.du, cache.u, 0.2)
        @. cache.u += 0.1 * cache.du
    end
    return sum(abs2, cache.u)
end

@case 144 @views function jacobi(x)
    a = reshape(copy(x), 12, 12)
    b = copy(a)
    for _ in 1:100
        @. b[2:end-1, 2:end-1] = (a[1:end-2, 2:end-1] + a[3:end, 2:end-1] + a[2:end-1, 1:end-2] + a[2:end-1, 3:end]) / 4
        a, b = b, a
    end
    return norm(a)
end

@case 900 function triple_loop(x)
    a, c = reshape(x, 30, 30), zeros(30, 30)
    @inbounds for j in axes(c, 2), k in axes(a, 2), i in axes(c, 1)
        c[i, j] = muladd(a[i, k], a[k, j], c[i, j])
    end
    return sum(sin, c)
end

@case 200 function thomas(x)
    n = length(x)
    c, d = similar(x), similar(x)
    c[1], d[1] = -1 / (3 + x[1]), 1 / (3 + x[1])
    for i in 2:n
        m = 3 + x[i] + c[i-1]
        c[i], d[i] = -1 / m, (1 + d[i-1]) / m
    end
    for i in n-1:-1:1
        d[i] -= c[i] * d[i+1]
    end
    return dot(d, x)
end

const WORKSPACE = zeros(20)

@case 20 function global_cache(x)
    fill!(WORKSPACE, 0)
    axpy!(2.0, x, WORKSPACE)
    map!(tanh, WORKSPACE, WORKSPACE)
    return foldl((a, b) -> 0.9a + b, WORKSPACE)
end

@case 1024 function convolution(x)
    image, total = reshape(x, 32, 32), 0.0
    for I in CartesianIndices((2:31, 2:31))
        s = 0.0
        for J in CartesianIndices((-1:1, -1:1))
            s += image[I+J] / (1 + abs(J[1]) + abs(J[2]))
        end
        total += max(s - 2.5, 0.0)^2
    end
    return total
end

# Structs, closures and dispatch

mutable struct Particle
    position::Float64
    velocity::Float64
end

@case 8 function springs(x)
    particles = [Particle(p, 0.0) for p in x]
    for _ in 1:500
        for (a, b) in zip(particles, @view particles[2:end])
            force = b.position - a.position - 0.1
            a.velocity += 0.01force
            b.velocity -= 0.01force
        end
        foreach(p -> p.position += 0.01p.velocity, particles)
    end
    return sum(p.position^2 for p in particles)
end

struct Vec3{T<:Real}
    x::T
    y::T
    z::T
end
Base.:-(a::Vec3, b::Vec3) = Vec3(a.x - b.x, a.y - b.y, a.z - b.z)
squared(a::Vec3) = a.x^2 + a.y^2 + a.z^2

@case 180 function lennard_jones(x)
    atoms = [Vec3(x[3i-2] + i, x[3i-1], x[3i]) for i in 1:length(x)÷3]
    energy = 0.0
    for i in eachindex(atoms), j in i+1:lastindex(atoms)
        r2 = squared(atoms[i] - atoms[j]) + 0.5
        r2 > 25 && continue
        energy += 4 * (r2^-6 - r2^-3)
    end
    return energy
end

@case 3 function boxed(x)
    total = 0.0
    scale = x[1]
    add!(v) = (total += scale * v; scale = 0.999scale + 0.001x[2])
    for i in 1:10_000
        add!(sin(i * x[3] / 1000))
    end
    return total
end

Base.@kwdef struct Options
    steps::Int = 2000
    method::Symbol = :midpoint
end

function quadrature(f, a, b; options=Options(), weight=one)
    h = (b - a) / options.steps
    shift = options.method === :midpoint ? 0.5 : 0.0
    return h * sum(i -> weight(a + (i - shift) * h) * f(a + (i - shift) * h), 1:options.steps)
end

@case 3 keywords(x) = quadrature(t -> exp(-x[1] * t^2), -x[2], x[3]; weight=cos)

abstract type Tree end
struct Leaf <: Tree
    value::Float64
end
struct Fork <: Tree
    left::Tree
    right::Tree
end
grow(x) = length(x) == 1 ? Leaf(only(x)) : Fork(grow(x[1:end÷2]), grow(x[end÷2+1:end]))
evaluate(t::Leaf) = t.value
evaluate(t::Fork) = hypot(evaluate(t.left), sin(evaluate(t.right)))

@case 100 recursion(x) = evaluate(grow(x))

@generated function horner(t, c::NTuple{N}) where {N}
    return foldr((i, rest) -> :(muladd(t, $rest, c[$i])), 1:N-1; init=:(c[$N]))
end

@case 6 function generated(x)
    c = ntuple(i -> x[i], Val(6))
    return sum(horner(t, c)^2 for t in range(-1, 1; length=5000))
end

@enum Phase solid liquid gas

@case 3 function enums(x)
    temperature, phase = x[1], solid
    for _ in 1:5000
        temperature += (phase == solid ? x[2] : phase == liquid ? x[3] : 0.1temperature) / 1000
        phase = temperature < 1.5 ? solid : temperature < 2.5 ? liquid : gas
    end
    return temperature * (1 + Int(phase))
end

@case 4 function dictionary(x)
    rates = Dict(:birth => x[1], :death => x[2], :crowding => x[3])
    state = (; population=x[4], total=0.0)
    for _ in 1:3000
        (; population, total) = state
        change = (rates[:birth] - rates[:death] / 2 - rates[:crowding] * population) * population
        state = (; population=population + 0.01change, total=total + population * get(rates, :tax, 0.01))
    end
    return state.total
end

# Differential equations

lorenz((x, y, z), (s, r, b)) = (s * (y - x), x * (r - z) - y, x * y - b * z)

@case 3 function tuples(x)
    u, p, h = (1.0, 0.0, 0.0), (10x[1], 12x[2], 3x[3]), 1e-4
    for _ in 1:20_000
        k1 = lorenz(u, p)
        k2 = lorenz(u .+ h / 2 .* k1, p)
        k3 = lorenz(u .+ h / 2 .* k2, p)
        k4 = lorenz(u .+ h .* k3, p)
        u = @. u + h / 6 * (k1 + 2k2 + 2k3 + k4)
    end
    return sum(abs2, u)
end

function lotka!(du, u, p, t)
    a, b, c, d = p
    du[1] = a * u[1] - b * u[1] * u[2] + 0.01sin(t)
    du[2] = -c * u[2] + d * u[1] * u[2]
    return nothing
end

@case 4 function heun(x)
    u, k1, k2, guess, h = ones(2), zeros(2), zeros(2), zeros(2), 0.001
    saved = Vector{Float64}[]
    for (i, t) in enumerate(0:h:5)
        lotka!(k1, u, x, t)
        guess .= u .+ h .* k1
        lotka!(k2, guess, x, t + h)
        u .+= h / 2 .* (k1 .+ k2)
        i % 500 == 0 && push!(saved, copy(u))
    end
    return sum(v -> sum(abs2, v .- 1), saved)
end

@case 2 function adaptive(x)
    t, u, h = 0.0, x[1], 0.01
    while t < 3
        h = min(h, 3 - t)
        k1 = -x[2] * u^2 + cos(t)
        k2 = -x[2] * (u + h * k1)^2 + cos(t + h)
        estimate = abs(h * (k2 - k1) / 2)
        if estimate < 1e-6
            t += h
            u += h * (k1 + k2) / 2
        end
        h *= clamp(0.9sqrt(1e-6 / (estimate + 1e-20)), 0.2, 2.0)
    end
    return u
end

@case 3 function pendulum(x)
    q, p = x[1], x[2]
    for _ in 1:100_000
        p -= 5e-5 * x[3] * sin(q)
        q += 1e-4p
        p -= 5e-5 * x[3] * sin(q)
    end
    return q^2 + p
end

const STIFFNESS = spdiagm(-1 => -ones(39), 0 => fill(2.5, 40), 1 => -ones(39))

@case 40 function conjugate_gradients(x)
    u, r, p, q = zero(x), copy(x), copy(x), similar(x)
    rho = r ⋅ r
    for _ in 1:200
        mul!(q, STIFFNESS, p)
        alpha = rho / (p ⋅ q)
        axpy!(alpha, p, u)
        axpy!(-alpha, q, r)
        rho, old = r ⋅ r, rho
        sqrt(rho) < 1e-12 && break
        p .= r .+ (rho / old) .* p
    end
    return sum(abs2, u)
end

@case 30 function implicit_euler(x)
    A = I + 0.1 * SymTridiagonal(fill(2.0, 30), fill(-1.0, 29))
    D, u = Diagonal(range(0.1, 1, 30)), x
    for _ in 1:100
        u = A \ (u - 0.01 * D * u .^ 3)
    end
    return u' * D * u
end

# Statistics

const OBSERVED = randn(Xoshiro(1), 10_000)

@case 4 function kalman(x)
    A, H = [1 0.1; -0.1x[1] 0.9], [1.0 0.0]
    Q, R = Diagonal(x[2:3] .^ 2), fill(x[4], 1, 1)
    m, P, score = zeros(2), Matrix(1.0I, 2, 2), 0.0
    for y in OBSERVED[1:300]
        m, P = A * m, A * P * A' + Q
        v, S = [y] - H * m, H * P * H' + R
        K = P * H' / S
        m, P = m + K * v, (I - K * H) * P
        score -= (logdet(S) + v' * (S \ v)) / 2
    end
    return score
end

@case 3 function garch(x)
    variance, score = var(OBSERVED), 0.0
    for r in OBSERVED
        score += log(2π * variance) + r^2 / variance
        variance = x[1] + 0.2x[2] * r^2 + 0.5x[3] * variance
    end
    return score / length(OBSERVED)
end

function logsumexp(v)
    m = maximum(v)
    return m + log(sum(a -> exp(a - m), v))
end

@case 12 function hidden_markov(x)
    T = reshape(x[1:9], 3, 3)
    logT, means = log.(T ./ sum(T; dims=2)), x[10:12]
    alpha = fill(-log(3), 3)
    for y in view(OBSERVED, 1:1000)
        alpha = [logsumexp(alpha .+ logT[:, j]) - (y - means[j])^2 / 2 for j in 1:3]
    end
    return logsumexp(alpha)
end

@case 3 function gaussian_process(x)
    t, y = range(0, 4, 40), OBSERVED[1:40]
    K = [x[1] * exp(-(a - b)^2 / x[2]) for a in t, b in t]
    C = cholesky(Symmetric(K + x[3] * I))
    return sum(abs2, C.L \ y) / 2 + sum(log, diag(C.U))
end

const GROUPS, COUNTS = rand(Xoshiro(2), 1:10, 5000), rand(Xoshiro(3), 0:6, 5000)

@case 12 function poisson(x)
    effects, slope, spread = x[1:10], x[11], exp(x[12])
    score = -sum(abs2, effects) / 2spread^2 - 10log(spread)
    for (g, k, z) in zip(GROUPS, COUNTS, OBSERVED)
        eta = effects[g] + slope * z
        score += k * eta - exp(eta) - log(factorial(k))
    end
    return score
end

@case 3 function asian_option(x)
    rng, payoff = Xoshiro(42), 0.0
    for _ in 1:1000
        price, average = 1 + x[1], 0.0
        for _ in 1:50
            price *= exp((0.05 - x[2]^2 / 2) / 50 + x[2] * randn(rng) / sqrt(50))
            average += price / 50
        end
        payoff += max(average - 1 - x[3], 0)
    end
    return payoff / 1000
end

@case 10 function variational(x)
    rng = MersenneTwister(7)
    return mean(1:200) do _
        z = x[1:5] .+ exp.(x[6:10]) .* randn(rng, 5)
        sum(log1p.(z .^ 2)) - sum(x[6:10])
    end
end

@case 500 function shortfall(x)
    losses = sort(x .* OBSERVED[1:500]; rev=true)
    order = sortperm(x; by=v -> abs(v - 0.6))
    return mean(losses[1:25]) + quantile(losses, 0.3) + median(x) + sum(x[order[1:10]]) + std(losses)
end

@case 100 function insertion_sort(x)
    v = copy(x)
    for i in 2:length(v)
        j = i
        while j > 1 && v[j-1] > v[j]
            v[j-1], v[j] = v[j], v[j-1]
            j -= 1
        end
    end
    return sum(i * v[i]^2 for i in eachindex(v))
end

# Networks

struct Dense{M,V,F}
    weight::M
    bias::V
    activation::F
end
(layer::Dense)(x) = layer.activation.(layer.weight * x .+ layer.bias)
relu(x) = ifelse(x > 0, x, zero(x))

@case 67 function perceptron(x)
    p = Float32.(x) .- 0.6f0
    layers = (Dense(reshape(p[1:32], 8, 4), p[33:40], tanh), Dense(reshape(p[41:64], 3, 8), p[65:67], identity))
    logits = foldl(|>, layers; init=Float32.(reshape(OBSERVED[1:256], 4, 64)))
    labels = (1:3) .== permutedims(mod1.(1:64, 3))
    return -mean(sum(labels .* (logits .- log.(sum(exp, logits; dims=1))); dims=1))
end

sigmoid(x) = x >= 0 ? inv(1 + exp(-x)) : exp(x) / (1 + exp(x))

@case 80 function recurrent(x)
    W, h, c = reshape(x .- 0.6, 16, 5), zeros(4), zeros(4)
    for y in Iterators.take(OBSERVED, 300)
        gates = W * vcat(h, y)
        i, f, o, g = (view(gates, 4k-3:4k) for k in 1:4)
        c = sigmoid.(f) .* c + sigmoid.(i) .* tanh.(g)
        h = sigmoid.(o) .* tanh.(c)
    end
    return sum(h)
end

@case 48 function attention(x)
    tokens = reshape(OBSERVED[1:40], 4, 10)
    Q, K, V = (W * tokens for W in eachslice(reshape(x, 4, 4, 3); dims=3))
    scores = K' * Q / 2 + [i > j ? -Inf : 0.0 for i in 1:10, j in 1:10]
    weights = mapslices(s -> exp.(s .- logsumexp(s)), scores; dims=1)
    return sum(relu, stack((c .- mean(c)) ./ std(c) for c in eachcol(V * weights + tokens)))
end

# Other numbers, and the rest

@case 2 function single(x)
    a, s = Float32(x[1]), 0.0f0
    for i in 1:2000
        s = 0.99f0 * s + cos(a + i * 1.0f-3) * Float32(x[2])
    end
    return s
end

function fourier(v)
    n = length(v)
    n == 1 && return complex(v)
    even, odd = fourier(v[1:2:end]), fourier(v[2:2:end]) .* cispi.(-2 .* (0:n÷2-1) ./ n)
    return [even + odd; even - odd]
end

@case 64 spectrum(x) = sum(abs.(fourier(x)) ./ (1:64))

@case 3 function qubit(x)
    a, b = 1.0 + 0im, 0.0im
    for k in 1:10_000
        drive = x[1] * cis(x[2] * k / 1000)
        a, b = a - 1e-3im * (x[3] * a + drive * b), b - 1e-3im * (conj(drive) * a - x[3] * b)
    end
    return abs2(b) + angle(a)
end

@case 5 function logged(x)
    messages, w = IOBuffer(), copy(x)
    for epoch in 1:300
        loss = sum(abs2, w .^ 2 .- 0.5)
        isfinite(loss) || error("diverged at epoch $epoch: $loss")
        epoch % 100 == 0 && println(messages, "epoch $epoch: loss = $(round(loss; digits=3))")
        @debug "step" epoch loss
        w .-= 0.001 .* w .* (w .^ 2 .- 0.5)
    end
    @assert !isempty(take!(messages))
    return prod(w)
end

@case 120 function time_warping(x)
    a, b = x[1:60], x[61:end]
    D = fill(Inf, 61, 61)
    D[1, 1] = 0
    for j in 1:60, i in 1:60
        D[i+1, j+1] = (a[i] - b[j])^2 + min(D[i, j], D[i, j+1], D[i+1, j])
    end
    return D[end, end]
end

@case 20 function interpolation(x)
    knots, total = cumsum(x), 0.0
    for t in range(1.1, 6, 3000)
        i = clamp(searchsortedlast(knots, t), 1, length(knots) - 1)
        w = (t - knots[i]) / (knots[i+1] - knots[i])
        total += (1 - w) * x[i] + w * x[i+1]
    end
    return total
end

@case 2 function kepler(x)
    total = 0.0
    for M in LinRange(0.1, 3, 1000)
        E = M
        while true
            step = (E - 0.8x[1] * sin(E) - M) / (1 - 0.8x[1] * cos(E))
            E -= step
            abs(step) < 1e-13 && break
        end
        s, c = sincos(E)
        total += atan(x[2] * s, c - x[1])
    end
    return total
end

@case 2000 function deposit(x)
    density = zeros(32)
    for position in x
        cell = floor(Int, 40position)
        w = 40position - cell
        density[mod1(cell, 32)] += 1 - w
        density[mod1(cell + 1, 32)] += w
    end
    return sum(abs2, diff(density)) + maximum(density - circshift(density, 3))
end

# The trial

"Whether a value and a gradient at `x` are those of plain Julia, along three directions."
function agrees(f, x, (value, (gradient,)))
    expected = f(x)
    steps, tolerance = expected isa Float32 ? ((1e-2, 1e-3), 1e-2) : ((1e-5, 1e-7, 1e-8), 1e-5)
    value isa typeof(expected) && isapprox(value, expected; rtol=tolerance / 1000) || return false
    return all(1:3) do seed
        v = normalize(randn(Xoshiro(seed), length(x)))
        any(h -> abs((f(x + h * v) - f(x - h * v)) / 2h - gradient ⋅ v) <= tolerance * norm(gradient), steps)
    end
end

function trial(f, n)
    x, y = (0.3 .+ 0.6 .* rand(Xoshiro(seed), n) for seed in (11, 12))
    fast = jit(x -> grad(f, x))
    print(rpad(nameof(f), 22))
    verdict = :right
    for (name, call, point) in (("grad", x -> grad(f, x), x), ("jit", fast, x), ("elsewhere", fast, y))
        try
            seconds = @elapsed result = call(point)
            print(name, lpad(round(seconds; digits=3), 8), " s   ")
            agrees(f, point, result) || (verdict = :wrong; break)
        catch error
            print(name, ": ", first(sprint(showerror, error), 200), "   ")
            verdict = :failed
            break
        end
    end
    println(verdict)
    flush(stdout)
    return verdict
end

verdicts = [trial(f, n) for (f, n) in CASES if isempty(ARGS) || string(nameof(f)) in ARGS]
println(count(==(:right), verdicts), " of ", length(verdicts), " are right")
exit(:wrong in verdicts || count(==(:failed), verdicts) > 2)
