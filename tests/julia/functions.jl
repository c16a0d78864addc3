# Ordinary Julia code, against itself on plain arrays.

x, z, A, B, C, S = sample(3), sample(4), sample(3, 4), sample(4, 2), sample(2, 3, 4), sample(3, 3) + 3I
const K = sample(2, 3)

leaky(v::Real) = v > 1 ? log(v - 1) : v < 0.7 ? 0 : 0.1v

function newton_root(a::Real)
    root = a
    while abs(root^2 - a) > 1e-13
        root = (root + a / root) / 2
    end
    return root
end

@testset "numbers" begin
    @agree (x,) begin
        [x[1] * x[2] / x[3] - 2, x[1]^3, x[2]^-2, x[1]^x[2], 2^x[3], x[1]^length(x), ℯ^x[1], pi * x[2], 1 // 3 + x[1], 0]
        [atan(x[1], 2), hypot(x[1], 2), max(x[1], 1), clamp(x[2], 0.8, 1.2), rem(-5x[1], x[2]), mod(5x[1], x[3]), div(9x[1], x[2])]
        [sinpi(x[1]), exp2(x[2]), deg2rad(x[3]), muladd(x...), log(x[1] + 1, x[2]), copysign(x[1], -x[2]), x[round(Int, x[1]) + 1]]
        newton_root(x[1]) * (x[2] ≈ x[2] + 1e-12) + abs(exp(complex(x[1], x[2])))
    end
end

@testset "broadcasting and map" begin
    @agree (x, z, A) begin
        tanh.(A .* x .+ z') .^ 2 ./ (1:3) .- x[1]
        ifelse.(A .> 1, A, 0) .+ (A .<= 1) .* abs2.(x) .+ clamp.(A, 0.8, 1.2) .+ Float64.(A) .* .!isnan.(A)
        leaky.(A) + map((a, b) -> a * b, A, A) - 2A / x[1]
        (s = x[1]; map(v -> s * v^2, z))
        (v -> try round(Int, v) * v catch; v end).(3x)
        newton_root.(x) .* (1.0, 2.0, 3.0)
    end
    @test statements(v -> sum(leaky.(v) .* v) + sum(leaky, v), fill(1.1, 50)) == statements(v -> sum(leaky.(v) .* v) + sum(leaky, v), fill(0.8, 5))
    @test statements((v, s) -> map(e -> e * s + 1, v), sample(50), 2.0) == [:multiply, :add]
    @test_throws DomainError grad(v -> sum(log.(v)), [1.0, -1.0])
    @test_throws DomainError grad(v -> sum(e -> 2log(e), v), [1.0, -1.0])
    @test_throws DimensionMismatch grad(v -> sum(v .+ ones(2)), x)
    @test grad(v -> sum((e -> e > 0 ? sqrt(e) : e).(v)), [4.0, -4.0])[2] == ([0.25, 1.0],)
end

@testset "a broadcast function with effects runs once for each element" begin
    rng, twin = Xoshiro(1), Xoshiro(1)
    @test grad(v -> sum(map(e -> e * rand(rng), v)), z)[2][1] == [rand(twin) for _ in z]
    noisy(rng) = v -> (jitter = e -> e * rand(rng); sum(jitter.(jitter.(v) .+ 1) .* randn(rng, eltype(v), 4)) * rand(rng, eltype(v)))
    @test grad(noisy(Xoshiro(2)), z)[1] ≈ noisy(Xoshiro(2))(z)
    @test allunique(grad(v -> sum(v .* rand.()), z)[2][1])
end

@testset "reductions" begin
    @agree (C, z) begin
        sum(C; dims=(1, 3)) .* maximum(C; dims=2) .- prod(C; dims=2) ./ minimum(C) .+ cumsum(C; dims=3)
        [sum(abs2, C), prod(z), mapreduce(sin, +, z; init=1.0), maximum(z; init=9.0), count(z .> 1), any(z .> 1), foldl(-, z), z[argmax(z)]]
        [mean(C), var(z), std(z), norm(C), norm(z, 1), norm(z, 3), norm(z, Inf), normalize(z)[1]]
        mean(C; dims=3) .+ sum(sort(z) .* cumprod(z))
    end
    @test grad(prod, [2.0, 0.0, 3.0])[2] == ([0.0, 6.0, 0.0],)
    @test grad(norm, zeros(2))[2] == (zeros(2),)
    @test grad(norm, [3e200, 4e200])[2][1] ≈ [0.6, 0.8]
    @test grad(maximum, [1.0, 1.0])[2] == ([0.5, 0.5],)
end

@testset "shapes and indexing" begin
    @agree (x, A, C) begin
        reshape(C, 4, :) .* vec(A)[1:2:end]' .+ reshape(permutedims(C, (3, 1, 2)), 4, 6)
        [A x; 1 2 3 4 x[1]]
        vcat(K, x', A')
        cat(C, K, C[:, :, 1]; dims=3)
        [1; x; x[end]; A[:, 2]]
        stack([x, 2x]; dims=1) + reduce(hcat, [x, x])' + reverse(A; dims=1)[:, 1:2]' + repeat(x', 2)
        A[[3, 1, 3], end:-2:1] .* C[2, [1 2; 3 3; 1 1], 4] .* A[[5, 5, 12]] .* A[[true, true, true], [2, 2]]
        [A[A .> 1]; A[CartesianIndex(2, 3)]; A[[CartesianIndex(1, 2), CartesianIndex(3, 4)]]; A[2, 3, 1]; x[2:1]]
        sum(sum(column) * column for column in eachcol(A))
    end
    @test_throws BoundsError grad(v -> sum(v[[0, 1]]), x)
    @test_throws BoundsError grad(v -> v[4], x)
end

function overwritten!(a::AbstractMatrix, v::AbstractVector)
    row, everything, flipped = view(a, 2, :), vec(a), a'
    row[2:3] = v[1:2]
    everything[5] *= v[3]
    flipped[4, :] .*= v
    a[[1, 1], [2, 3]] = a[2:3, 1:2]
    view(row, 1:2) .= view(row, 2:3) .^ 2
    twice = view(a, [3, 3], :)
    twice[1:1, 1:2] .= v[1]
    a[a .> 1.4] .= 0
    return a .* row'
end

function recurrence(v::AbstractVector)
    out, before = similar(v), copy(v)
    out[1] = 1
    for i in 2:length(v)
        v[i] += v[i-1]
        out[i] = out[i-1] * v[i]
    end
    scratch = zeros(eltype(v), length(v))
    scratch .= out
    return scratch + before + copyto!(similar(v), v)
end

@testset "writes and views" begin
    @agree (A, x) begin
        overwritten!(A, x)
        recurrence(x)
        (float(x)[1] = 0; @views x[[2, 2, 3]] .+= A[:, 1]; x[[2, 2]] .*= A[1:2, 2]; x)
        mul!(copy(x), A, A[1, :], 2.0, x[1])
    end
    given = copy(x)
    grad(v -> sum(recurrence(v)), given)
    @test given == x
    @test_throws "shares its memory with args[2]" grad((a, b) -> (a[1] = 0; sum(b)), given, view(given, 1:2))
    @test grad(dot, x, x)[2] == (x, x)
    weights = ones(3)
    @test grad(v -> (first = dot(v, weights); weights .= 2; first + dot(v, weights)), x)[2] == (fill(3.0, 3),)
end

@testset "linear algebra" begin
    @agree (x, A, B, S) begin
        K * A * B + (K * x) * (x' * A * B) .+ x' * S * x .+ dot(x, K[1, :])
        Diagonal(x) * S + LowerTriangular(S) * S' + Symmetric(S) * diagm(x) + triu(S, 1) + S^2 - 2I
        S \ A + UpperTriangular(S) \ A + inv(S) * A + (A' / S)' .+ (K' * K + I) \ x
        [B \ A[1, :]; A \ x; det(S); logdet(S); tr(S); diag(A, 1)]
        (f = cholesky(Symmetric(S)); f.L * (f \ x) .+ logdet(f))
        (f = eigen(Symmetric(S)); f.vectors .^ 2 .* f.values')
        (f = svd(B); f.U .+ sum(f.Vt) .+ svdvals(A)[1])
    end
    @test statements((a, b) -> a * b, A, B) == [:matmul]
    # LinearAlgebra's generic code skips zeros and ones.
    @test grad(s -> sum(s * K * x), 1.0)[2][1] ≈ sum(K * x)
    @test grad(a -> sum(K * collect(a)), zeros(3, 2))[2][1] ≈ K' * ones(2, 2)
    @test grad(v -> dot(x, S, v), zeros(3))[2][1] ≈ S' * x
    @test grad(a -> isdiag(a) ? norm(collect(a)) : 1.0, zeros(2, 2))[1] == 0
    @test_throws SingularException grad(a -> sum(a \ x), zeros(3, 3))
    @test_throws PosDefException grad(a -> sum(cholesky(Symmetric(a)).U), -S)
    @test_throws "differs" trace(a -> a \ x, S)(zeros(3, 3))
    collinear = [1.0 2; 2 4; 3 6]
    @test grad(v -> sum(collinear \ v), x)[2][1] ≈ fill(3, 3) .* (1:3) / 70
    @test_throws "full rank" grad(a -> sum(a \ x), collinear)
end

@testset "a library's shortcut at a special value keeps the gradient" begin
    origin, diagonal = zeros(2), [2.0 0; 0 3]
    @agree (origin,) begin
        sind.(origin) + cosd.(origin .+ 90) + tand.(origin) + cosc.(origin .+ [0, 0.3]) + sinc.(origin .+ [0.1, 0.3])
        norm([1, 2] .+ origin[1], 2 + origin[2]) + det([origin[1] 1; origin[2] 1])
    end
    for f in (exp, expm1, log, sin, cos, sinpi, z -> z^1.5, z -> z^-2.0, z -> 2^z), at in (2.0 + 0im, 1.0im)
        value, (slope, _) = grad((a, b) -> imag(f(complex(a, b))), reim(at)...)
        @test isapprox(value, imag(f(at)); atol=1e-12) && isapprox(slope, imag(f(at + 1e-6) - f(at - 1e-6)) / 2e-6; atol=1e-6)
    end
    @test hessian(sinc, 0.0) ≈ -pi^2 / 3
    @test grad(a -> sum(factorize(a) \ ones(2)), diagonal)[2][1] ≈ -[1/4 1/6; 1/6 1/9]
    @test grad(a -> sum(a^2.0), diagonal)[2][1] ≈ ones(2, 2) * diagonal + diagonal * ones(2, 2)
    @test grad(a -> issymmetric(a) * logdet(cholesky(collect(a))), diagonal)[2][1] ≈ inv(diagonal)
end
