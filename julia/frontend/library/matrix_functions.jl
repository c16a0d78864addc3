# Functions of matrices. Julia's methods go by Schur vectors, by eigenvectors, or by the structure that a matrix happens to have.
# The models here use only products and solves, so they have derivatives at repeated eigenvalues too.

const FunctionArgument = Union{
    DenseMatrix,LinearAlgebra.HermOrSym{<:Inexact,<:StridedMatrix},LinearAlgebra.UpperOrLowerTriangular{<:Inexact},
    LinearAlgebra.Bidiagonal{<:Inexact},LinearAlgebra.Tridiagonal{<:Inexact},SymTridiagonal{<:Inexact},
}

column_norm(a::Matrix) = maximum(sum(abs, stop_gradient(a); dims=1))

"The coefficients of the Padé approximant of degree 13 to the exponential, which is exact to rounding up to a norm of 5."
const PADE = ntuple(k -> Float64(factorial(big(27 - k)) * factorial(13) // (factorial(big(26)) * factorial(k - 1) * factorial(14 - k))), 14)

function exponential(a::Matrix{T}) where {T}
    size = column_norm(a)
    size < Inf || cannot_differentiate("A function of a matrix that is not finite has no derivative.")
    squarings = as_fixed(identity, ceil(Int, log2(max(size / 5, 1))))
    x = a ./ real(T)(2)^squarings
    square, unit = x * x, identity_for(a)
    even, odd = real(T)(PADE[13]) .* unit, real(T)(PADE[14]) .* unit
    for k in (11, 9, 7, 5, 3, 1)
        even, odd = square * even .+ real(T)(PADE[k]) .* unit, square * odd .+ real(T)(PADE[k+1]) .* unit
    end
    odd = x * odd
    y = (even .- odd) \ (even .+ odd)
    for _ in 1:squarings
        y = y * y
    end
    return y
end

refuse_branch_cut() = cannot_differentiate(
    "This function of a matrix takes a root or a logarithm of an eigenvalue that is zero or negative, or nearly so, " *
    "where it has no derivative here. Shift the matrix, or use `eigen`.")

is_off_branch_cut(a::Matrix) = all(isfinite, a) && all(v -> abs(v) > 0 && abs(angle(v)) < pi - 1e-4, eigvals(a))

"The principal root, by the iteration of Denman and Beavers. Its error is squared in each step, as are those of its derivatives."
function square_root(a::Matrix)
    as_model(is_off_branch_cut, a) || refuse_branch_cut()
    # The root does not depend on the scale, which only saves steps.
    scale, unit = exp(log_magnitude(stop_gradient(a)) / size(a, 1)), identity_for(a)
    improved((y, z)) = ((y .+ inv(z)) ./ 2, (z .+ inv(y)) ./ 2)
    pair, steps = (a ./ scale, unit), 0
    while !(column_norm(pair[1] * pair[2] .- unit) < 0.01)
        (steps += 1) < 100 || refuse_branch_cut()
        pair = improved(pair)
    end
    return sqrt(scale) .* improved(improved(improved(improved(pair))))[1]
end

"By roots until the matrix is near the identity, and then the series of `atanh`."
function logarithm(a::Matrix{T}) where {T}
    as_model(is_off_branch_cut, a) || refuse_branch_cut()
    scale, unit = exp(log_magnitude(stop_gradient(a)) / size(a, 1)), identity_for(a)
    x, factor = a ./ scale, 2
    while !(column_norm(x .- unit) < 0.5)
        x, factor = square_root(x), 2factor
    end
    z = (x .+ unit) \ (x .- unit)
    square, series = z * z, unit ./ 41
    for k in 39:-2:1
        series = square * series .+ unit ./ k
    end
    return factor .* (z * series) .+ log(scale) .* unit
end

"`im * a`, without the ties at zero that the booleans in `im` would bring."
turned(a::Matrix) = complex(eltype(a))(im) .* a

sine(a::Matrix) = eltype(a) <: Real ? imag.(exponential(turned(a))) : (exponential(turned(a)) .- exponential(turned(-a))) ./ 2im
cosine(a::Matrix) = eltype(a) <: Real ? real.(exponential(turned(a))) : (exponential(turned(a)) .+ exponential(turned(-a))) ./ 2
hyperbolic(a::Matrix, sign::Int) = (exponential(a) .+ sign .* exponential(-a)) ./ 2
shifted(a::Matrix, by::Int=1) = a .+ by .* identity_for(a)
area_sine(a::Matrix) = logarithm(a .+ square_root(shifted(a * a)))
area_tangent(a::Matrix) = (logarithm(shifted(a)) .- logarithm(shifted(-a))) ./ 2

for (f, model) in (
    exp => exponential, LinearAlgebra.exp! => exponential, sqrt => square_root, log => logarithm, sin => sine, cos => cosine,
    cbrt => a -> exponential(logarithm(a) ./ 3), cis => a -> exponential(turned(a)), tan => a -> cosine(a) \ sine(a),
    sinh => a -> hyperbolic(a, -1), cosh => a -> hyperbolic(a, 1), tanh => a -> (y = exponential(2 .* a); shifted(y) \ shifted(y, -1)),
    asinh => area_sine, atanh => area_tangent, acosh => a -> logarithm(a .+ square_root(shifted(a, -1)) * square_root(shifted(a))),
    asin => a -> turned(-area_sine(turned(a))), atan => a -> turned(-area_tangent(turned(a))),
    acos => a -> turned(area_sine(turned(a))) .+ real(eltype(a))(pi / 2) .* identity_for(a),
)
    @eval substitute(::$(typeof(f)), a::FunctionArgument; options...) = modelled($model, a, as_model(x -> $f(copy(x); options...), a))
end

substitute(::typeof(sincos), a::FunctionArgument) = (sin(a), cos(a))

"`value`, which Julia has computed from `a`, with the derivatives of `model`."
function modelled(model, a, value)
    isempty(a) && return value
    y = model(Matrix(a))
    is_close(x) = isapprox(x, value; rtol=cbrt(eps(real(eltype(x)))), atol=sqrt(eps(real(eltype(x)))))
    as_model(is_close, y) && !(eltype(value) <: Real && eltype(a) <: Complex) ||
        cannot_differentiate("This function of a matrix has no derivative here that can be computed accurately. Give it a rule with @diffrule.")
    # Julia wraps the result for a matrix that happens to be symmetric, which would hide half of the derivative.
    return with_derivatives(value isa SelfAdjoint && !(a isa Union{SelfAdjoint,SymTridiagonal}) ? Matrix(value) : value, y)
end

function substitute(::typeof(^), a::FunctionArgument, p::Union{Float,Rational})
    is_whole_power = !is_differentiated(p) && isinteger(p)
    return is_whole_power ? a^Int(p) : modelled(x -> exponential(real(eltype(x))(p) .* logarithm(x)), a, as_model(^, a, p))
end
