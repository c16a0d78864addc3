# LinearAlgebra, SparseArrays and Statistics against finite differences, above all where Julia takes a shortcut.
module LinearAlgebraTests

using LinearAlgebra, PyJDiff, SparseArrays, Statistics, Test

const GENERAL = [0.3 1.1 0.5; 2.0 0.4 -0.7; 0.6 -0.9 1.5]
const POSITIVE = [2.0 0.3 0.5; 0.1 1.4 -0.2; 0.4 0.2 3.1]
const SYMMETRIC, DIAGONAL, IDENTITY = POSITIVE + POSITIVE', [2.0 0 0; 0 1.3 0; 0 0 3.1], [1.0 0 0; 0 1 0; 0 0 1]
const K, TALL, V = [1.0 0.2 -0.3; 0.5 -1.1 0.8; 0.3 0.9 1.7], [POSITIVE; 0.4 -0.6 0.2], [0.7, -1.2, 0.4]
const DIRECTION = reshape(cos.(1:9), 3, 3)

"A number that depends on every element of `parts`."
function weighed(@nospecialize(parts::Tuple))
    total = 0.0
    for i in 1:length(parts)
        y = parts[i] isa Number ? [parts[i]] : vec(collect(parts[i]))
        total += real(dot(sin.(collect(i+1.0:i+length(y))), eltype(y) <: Real ? y : real.(y) - imag.(y) / 3))
    end
    return total
end

"Check the value and a slope of the tuple `f(a)` at each of the `points` in turn. With `jitted`, one compiled gradient serves them all."
function holds(@nospecialize(f), points::Matrix{Float64}...; jitted::Bool=false)
    total = weighed ∘ f
    derivative = jitted ? jit(a -> grad(total, a)) : a -> grad(total, a)
    for a in points
        value, (gradient,) = derivative(a)
        slope = (total(a + 1e-6DIRECTION) - total(a - 1e-6DIRECTION)) / 2e-6
        value ≈ total(a) || error("the value at $a is $value, not $(total(a))")
        isapprox(dot(gradient, DIRECTION), slope; rtol=1e-6) || error("the slope at $a is $(dot(gradient, DIRECTION)), not $slope")
    end
    return true
end

@testset "factorisations" begin
    @test holds(DIAGONAL, GENERAL, SYMMETRIC; jitted=true) do a
        f, q, c = lu(a), qr(TALL * a), cholesky(a'a)
        (f.L, f.U, f \ V, f' \ V, inv(f), det(f), lu(K) \ a, q.R, q.Q * [V; 1], q \ [V; 1], c.L, inv(c), Symmetric(a) \ V, pinv(a[:, 1:2]))
    end
    @test holds(DIAGONAL, GENERAL) do a
        e, s = eigen(a; sortby=abs), svd(TALL * a; full=true)
        (e.values, abs2.(e.vectors), s.U, s.S, eigvecs(Symmetric(a), Symmetric(SYMMETRIC)) .^ 2, eigmax(Symmetric(a)), opnorm(a))
    end
    singular = [1.0 2; 2 4]
    @test grad(a -> det(lu(a; check=false)), singular)[2][1] ≈ [4 -2; -2 1]
    @test map(jit(a -> issuccess(lu(a; check=false))), [singular + I, singular]) == [true, false]
    @test_throws SingularException grad(a -> sum(lu(a).U), singular)
    @test_throws "not Hermitian" grad(a -> sum(cholesky(a).U), GENERAL)
    @test_throws "jumps" grad(a -> sum(qr(a).Q * [V; 1]), [triu(K); 0 0 0])
    @test_throws "schur" grad(a -> sum(schur(a).T), GENERAL)
end

@testset "functions of matrices" begin
    @test holds(a -> (exp(a), sqrt(a), a^0.3, log(Symmetric(a)), cos(a)), IDENTITY, SYMMETRIC, POSITIVE)
    @test_throws "negative" grad(a -> sum(abs, sqrt(a)), -POSITIVE)
end

@testset "products, where a factor is zero or one" begin
    @test holds(GENERAL, IDENTITY; jitted=true) do a
        (mul!(copy(K), a', K, a[2], a[5]), BLAS.gemv!('T', a[5], a, V, a[2], copy(V)), BLAS.syrk!('U', 'N', a[2], a, 0.5, copy(K)),
         BLAS.trsm('R', 'L', 'T', 'N', a[5], a, K), axpy!(a[2], V, a[:, 1]), kron(a, V), Tridiagonal(a) \ V, Bidiagonal(a, :U) * V)
    end
end

@testset "sparse matrices and statistics" begin
    factor = cholesky(sparse(SYMMETRIC))
    @test holds(DIAGONAL) do a
        (sparse(K) * a, sparse(K)' \ a, factor \ a, spdiagm(0 => diag(a)) \ V, cov(TALL * a), std(a + K; dims=1), median(a + K))
    end
    solve = jit(b -> factor \ b)
    @test solve(V) ≈ SYMMETRIC \ V
    cholesky!(factor, sparse(2SYMMETRIC))
    @test solve(V) ≈ 2SYMMETRIC \ V
end

@testset "a long loop of small systems is captured" begin
    function rounds(a)
        x, y = copy(V), copy(V)
        for _ in 1:1000
            x = sin.(a \ mul!(y, a', x) + cholesky(Symmetric(a)) \ V) / (2 + norm(x))
        end
        return (x,)
    end
    @test count(statement -> statement.op === :nest, trace(rounds, POSITIVE).program.statements) == 1
    @test holds(rounds, POSITIVE)
end

end
