stable_sigmoid(x) = (small = exp(-abs(x)); x >= 0 ? 1 / (1 + small) : small / (1 + small))
skipping_zeros(w) = sum(k * w[k] for k in eachindex(w) if w[k] != 0)

function bisected_root(a)
    low, high = zero(a), a
    for _ in 1:50
        middle = (low + high) / 2
        low, high = middle^2 < a ? (middle, high) : (low, middle)
    end
    return low
end

function newtons_root(a)
    root = a
    while !(root^2 ≈ a)
        root = (root + a / root) / 2
    end
    return root
end

@testset "a tie in a smooth function is refused" begin
    @test_throws r"has a tie" grad(stable_sigmoid, 0.0)
    @test_throws r"has a tie" grad(x -> sum(stable_sigmoid.(x)), zeros(3))
    @test_throws r"has a tie" grad(skipping_zeros, [0.5, 0.0, 2.0])
    @test_throws r"has a tie" vjp(x -> cbrt.(x) .^ 3, zeros(2))
    @test_throws r"has a tie" jvp(stable_sigmoid, (0.0,), (1.0,))
    @test_throws r"has a tie" hessian(x -> norm(x)^2, zeros(2))
    @test_throws r"has a tie" grad((x, y) -> y == 0 ? sum(x) : sum(x) + y, [1.0], 0.0)
    rng = Xoshiro(0)
    @test_throws r"has a tie" grad(x -> rand(rng) * stable_sigmoid(x), 0.0)
    @test_throws r"another result" grad(x -> rand(rng) + (iszero(x) ? zero(x) : x), 0.0)
    @test_throws r"through this comparison" grad(bisected_root, 4.0)
end

@testset "true kinks and converged loops keep their derivatives" begin
    @test grad(x -> sum(abs, x), [0.0, -2.0])[2] == ([0.0, -1.0],)
    @test grad(maximum, ones(4))[2] == (fill(0.25, 4),)
    @test iszero(grad(x -> x > 0 ? x : zero(x), 0.0)[2][1])
    @test grad(x -> abs(x)^4, 0.0)[2] == (0.0,)
    @test grad(newtons_root, 4.0)[2][1] ≈ 0.25 rtol = 1e-6
end

@testset "a special case of iszero or isone gives way to the general path" begin
    m, v = [1.0 2; 3 4], [0.5, 2.0]
    sparing(w) = sum(k * w[k] for k in eachindex(w) if !iszero(w[k]))
    @test grad(sparing, [0.5, 0.0, 2.0]) == (6.5, ([1, 2, 3],))
    # A term this small would pass the comparison with the derivatives beside the point.
    @test grad(w -> w[1] + 1e-9 * dot(v, m, w), [1.0, 0.0])[2][1][2] ≈ 9e-9
    @test hessian(s -> sum(s * m * v)^2, 1.0) ≈ 2 * sum(m * v)^2
    @test jacobian(w -> [dot(v, m, w), w[1]], zeros(2)) ≈ [v' * m; 1 0]
    @test grad(a -> sum(collect(a) \ v), [2.0 0; 0 4])[2][1] ≈ -[1 / 2, 1 / 4] * [1 / 4 1 / 2]
    @test grad(w -> sum(Diagonal(w) .+ w[1]), zeros(2))[2] == ([5, 1],)
    @test derivative(trace(s -> sum(s * m * v), 1.0), 1.0) ≈ sum(m * v)
    @test_throws "picks a special case" trace(w -> derivative(sparing, w), [1.0, 0.0])
    @test trace((w, d) -> derivative(u -> iszero(d) ? u^2 : u, w), 3.0, 0.0)(4.0, 0.0) == 8
end

@testset "a special case stands if it has its own value, or holds beside the point" begin
    @test grad(x -> iszero(x) ? 2x + 1 : 3x, 0.0) == (1, (2,))
    @test grad(x -> iszero(x) ? one(x) : sin(x) / x, 0.0) == (1, (ZeroTangent(),))
    @test grad(x -> iszero(x - x) ? x^2 : x, 1.0) == (1, (2,))
    # At a jump or a kink, the derivatives beside the point would not show a lost term.
    m, v = [1.0 2; 3 4], [0.5, 2.0]
    @test grad(w -> count(iszero, collect(w)) + dot(v, m, w) + sum(abs, w), zeros(2)) == (2, (m' * v,))
    @test_throws "too many special cases" grad(w -> count(iszero, collect(w)) + w[1], zeros(300))
end
