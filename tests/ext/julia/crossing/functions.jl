# The cross-language suite in Julia. `functions.py` has the same functions in Python.
module Functions

# Each is called a few times, so it is compiling them that takes the time.
Base.Experimental.@optlevel 0

using LinearAlgebra

square(x) = x * x
damped_sine(x) = exp(-x) * sin(3x)
ratio(a, b) = a / (1 + b^2)
scalar_branch(a, b) = a > b ? a * b : a + b^3
polar(a, b) = atan(a, b) + hypot(a, b)

function newton_root(x)
    root = one(x)
    for _ in 1:6
        root = (root + (x + 2) / root) / 2
    end
    return root
end

scaled(a, b) = a .* b
pair_of_numbers(a, b) = (a * b, a - b)
sum_of_squares(x) = sum(x .^ 2)
inner_product(a, b) = dot(a, b)
two_norm(x) = norm(x)

function softmax(x)
    e = exp.(x .- maximum(x))
    return e ./ sum(e)
end

logsumexp(x) = log(sum(exp.(x)))
rosenbrock(x) = sum(100 .* (x[2:end] .- x[1:end-1] .^ 2) .^ 2 .+ (1 .- x[1:end-1]) .^ 2)
running_total(x) = cumsum(x)
product(x) = prod(x)
backwards(x) = reverse(x) .* x
repeated_index(x) = x[[1, 3, 3, 5]]
positive_part(x) = x[x .> 0]
in_order(x) = sort(x)
joined(a, b) = vcat(a, b, a)
outer_product(a, b) = a * b'

function horner(a, b)
    total = zero(b)
    for coefficient in a
        total = total * b + coefficient
    end
    return total
end

function recurrence(x)
    y = similar(x)
    y[1] = x[1]
    for i in 2:length(x)
        y[i] = tanh(y[i-1] + x[i])
    end
    return y
end

function halved_until_small(x)
    while sum(x .^ 2) > 0.1
        x = x ./ 2
    end
    return x
end

unused_argument(a, b) = sin.(a)
of_nothing(a, b) = vec(sum(a; dims=1)) .+ b
matrix_product(a, b) = a * b
matrix_vector(a, b) = a * b
gram(x) = x' * x
transposed(x) = permutedims(x)
column_sums(x) = vec(sum(x; dims=1))
row_maxima(x) = maximum(x; dims=2)
centred(x) = x .- sum(x; dims=1) ./ size(x, 1)
scaled_rows(a, b) = a .* b
scaled_columns(a, b) = a .* b'
column_major_reshape(x) = reshape(x, 2, 6)
row_major_reshape(x) = permutedims(reshape(permutedims(x), 6, 2))
corner(x) = x[2:end, 1:2:end]
two_elements(x) = x[1, 4] * x[3, 2]
side_by_side(a, b) = hcat(a, b)
on_top(a, b) = vcat(a, b)

function overwritten_column(a, b)
    y = copy(a)
    y[:, 2] = b .* a[:, 1]
    return y
end

function write_through_view(x)
    y = copy(x)
    row = view(y, 2, :)
    row .*= x[1, :]
    return y
end

leaky_relu(x) = ifelse.(x .> 0, x, 0.1 .* x)
clipped(x) = clamp.(x, -0.5, 0.5)
softplus(x) = map(v -> log1p(exp(v)), x)
ridge(a, b) = (a' * a + I) \ (a' * b)
log_determinant(x) = logabsdet(x * x' + I)[1]
inverse(x) = inv(x * x' + I) * x
cholesky_factor(x) = cholesky(Symmetric(x * x' + I)).U * x
singular_values(x) = svdvals(x)
trace_of_product(a, b) = tr(a * b)

function recurrent_cell(a, b, c)
    state = tanh.(a * b .+ c)
    return state, sum(state .* c)
end

cube_unchanged(x) = x
cube_permuted(x) = permutedims(x, (3, 1, 2))
cube_middle_sum(x) = dropdims(sum(x; dims=2); dims=2)
cube_slice(x) = x[2, :, 2:3]
cube_broadcast(a, b) = a .* b
cube_running_total(x) = cumsum(x; dims=3)
cube_joined(a, b) = cat(a, b; dims=3)
cube_reshaped(x) = reshape(x, 6, 4)
rank4_elementwise(x) = tanh.(x) .* x
rank4_permuted(x) = permutedims(x, (2, 4, 1, 3))
rank4_sums(x) = sum(x; dims=(1, 3))
rank4_slice(x) = x[:, 2, end:-1:1, 2:4]
rank4_broadcast(a, b) = a .+ b .* a
rank4_pooled(x) = dropdims(maximum(x; dims=4); dims=4)

concrete_signature(a::Vector{Float64}, b::Float64)::Float64 = sum(a .* a) * b

function written_into_zeros(x)
    y = zeros(length(x) - 1)
    for i in eachindex(y)
        y[i] = x[i+1] * x[i]
    end
    return y
end

mutable struct Particle
    position::Float64
    velocity::Float64
end

function moved_particle(x)
    particle = Particle(x[1], x[2])
    for force in x
        particle.velocity += 0.1 * (force - sin(particle.position))
        particle.position += 0.1 * particle.velocity
    end
    return particle.position, particle.velocity
end

function pushed(x)
    found = Float64[]
    for v in x
        v > 0 && push!(found, v^2)
        push!(found, sin(v))
    end
    return found
end

function totals_by_key(x)
    totals = Dict{Int,Float64}()
    for (i, v) in enumerate(x)
        totals[i%2] = get(totals, i % 2, 0.0) + v^2
    end
    return totals[0] * totals[1]
end

function kept_in_a_cell(x)
    total = Ref(1.0)
    foreach(v -> total[] = total[] * v + 1, x)
    return total[]
end

product_in_place(a, b) = mul!(ones(size(a, 1)), a, b, 2.0, 0.5)

function complex_response(a, b)
    z = sum(complex.(a, b) .* cis.(a)) / (2 + im * b[1])
    return abs(z), imag(z^2)
end

function long_loop_with_branches(a, b)
    state = b
    for i in 1:600
        drive = a[i%5+1]
        state += 0.01 * (drive > state ? (drive - state)^2 : -sin(state - drive)^2)
    end
    return state
end

function long_stencil(x)
    u, v = copy(x), copy(x)
    for _ in 1:600
        for i in 2:length(u)-1
            v[i] = u[i] + 0.002 * (u[i-1] - 2u[i] + u[i+1] - u[i]^3)
        end
        u, v = v, u
    end
    return u
end

function long_history(a, b)
    history = [a]
    while length(history) < 600
        push!(history, 0.99 * history[end] + 0.01 * cos(b * history[end]))
    end
    return sum(history) / 600
end

end
