# The discrete Fourier transform of any length in O(n log n), computed in ComplexF64. Several
# sequences are transformed together, interleaved as `lanes`, so that the inner loops are long.

const Signal = Vector{ComplexF64}

"A length with a prime factor beyond these goes through a convolution."
const RADICES = (4, 2, 3, 5, 7, 11, 13)

"Stockham's mixed-radix algorithm, which needs no reordering pass."
struct MixedRadix
    radices::Ints
    "`exp(-2pi i k / n)` for `k` from 0."
    roots::Signal
end

"Bluestein's algorithm: a product with a chirp, a convolution with its conjugate, and the product again."
struct Bluestein
    chirp::Signal
    "The transform of the convolution's kernel, over its length."
    spectrum::Signal
    padded::MixedRadix
end

"The radices whose product is `n`, or `nothing`."
function radices_of(n::Int)
    found = Int[]
    for radix in RADICES
        while n % radix == 0
            push!(found, radix)
            n ÷= radix
        end
    end
    return n == 1 ? found : nothing
end

MixedRadix(n::Int) = MixedRadix(radices_of(n)::Ints, ComplexF64[cispi(-2k / n) for k in 0:n-1])

function Bluestein(n::Int)
    size = min(nextpow(2, 2n - 1), 3 * nextpow(2, cld(2n - 1, 3)), 5 * nextpow(2, cld(2n - 1, 5)))
    chirp = ComplexF64[cispi(-Int(widemul(k, k) % 2n) / n) for k in 0:n-1]
    padded, kernel = MixedRadix(size), zeros(ComplexF64, size)
    for k in 0:n-1
        kernel[k+1] = kernel[mod(-k, size)+1] = conj(chirp[k+1]) / size
    end
    return Bluestein(chirp, first(transform!(padded, kernel, similar(kernel), 1)), padded)
end

fourier_algorithm(n::Int) = radices_of(n) === nothing ? Bluestein(n) : MixedRadix(n)

"The elements that each lane takes in the arrays given to `transform!`."
working_length(algorithm::MixedRadix) = length(algorithm.roots)
working_length(algorithm::Bluestein) = working_length(algorithm.padded)

"Transform `x`, overwriting it and `spare`. Returns the two arrays, the one with the result first."
function transform!((; radices, roots)::MixedRadix, x::Signal, spare::Signal, lanes::Int)
    done = 1
    for radix in radices
        radix == 4 ? radix_pass!(Val(4), spare, x, roots, done, lanes) :
        radix == 2 ? radix_pass!(Val(2), spare, x, roots, done, lanes) :
        radix == 3 ? radix_pass!(Val(3), spare, x, roots, done, lanes) :
        radix == 5 ? radix_pass!(Val(5), spare, x, roots, done, lanes) :
        prime_pass!(radix, spare, x, roots, done, lanes)
        x, spare, done = spare, x, done * radix
    end
    return x, spare
end

function transform!((; chirp, spectrum, padded)::Bluestein, x::Signal, spare::Signal, lanes::Int)
    scale!(identity, x, chirp, lanes)
    fill!(view(x, lanes*length(chirp)+1:lanes*length(spectrum)), 0)
    x, spare = transform!(padded, x, spare, lanes)
    # The inverse transform is the conjugate of the transform of the conjugate.
    scale!(identity, x, spectrum, lanes)
    map!(conj, x, x)
    x, spare = transform!(padded, x, spare, lanes)
    scale!(conj, x, chirp, lanes)
    return x, spare
end

function scale!(f::F, x::Signal, factors::Signal, lanes::Int) where {F}
    for (k, factor) in enumerate(factors), i in (k-1)*lanes+1:k*lanes
        x[i] = f(x[i]) * factor
    end
end

@inline times_minus_i(z::Complex) = Complex(z.im, -z.re)

@inline butterfly(a, b) = (a + b, a - b)

@inline function butterfly(a, b, c)
    middle, turn = a - 0.5 * (b + c), sqrt(0.75) * times_minus_i(b - c)
    return (a + (b + c), middle + turn, middle - turn)
end

@inline function butterfly(a, b, c, d)
    turn = times_minus_i(b - d)
    return ((a + c) + (b + d), (a - c) + turn, (a + c) - (b + d), (a - c) - turn)
end

const FIFTH, TWO_FIFTHS = cispi(0.4), cispi(0.8)

@inline function butterfly(a, b, c, d, e)
    near = a + FIFTH.re * (b + e) + TWO_FIFTHS.re * (c + d)
    far = a + TWO_FIFTHS.re * (b + e) + FIFTH.re * (c + d)
    near_turn = times_minus_i(FIFTH.im * (b - e) + TWO_FIFTHS.im * (c - d))
    far_turn = times_minus_i(TWO_FIFTHS.im * (b - e) - FIFTH.im * (c - d))
    return (a + (b + e) + (c + d), near + near_turn, far + far_turn, far - far_turn, near - near_turn)
end

"Split each of the `done * lanes` interleaved sequences of `from` into `radix` shorter ones."
function radix_pass!(::Val{radix}, to::Signal, from::Signal, roots::Signal, done::Int, lanes::Int) where {radix}
    count, width = length(roots) ÷ (done * radix), done * lanes
    for p in 0:count-1
        twiddles = ntuple(j -> @inbounds(roots[(j-1)*p*done+1]), Val(radix))
        @simd ivdep for q in 1:width
            sums = butterfly(ntuple(k -> @inbounds(from[q+width*(p+(k-1)*count)]), Val(radix))...)
            ntuple(Val(radix)) do j
                @inline
                @inbounds to[q+width*(radix*p+j-1)] = j == 1 ? sums[j] : sums[j] * twiddles[j]
            end
        end
    end
end

"`radix_pass!` for a radix that has no butterfly."
function prime_pass!(radix::Int, to::Signal, from::Signal, roots::Signal, done::Int, lanes::Int)
    count, width = length(roots) ÷ (done * radix), done * lanes
    for p in 0:count-1, j in 0:radix-1, k in 0:radix-1
        factor = roots[(j*k%radix*count+j*p)*done%length(roots)+1]
        target, source = width * (radix * p + j), width * (p + k * count)
        @inbounds @simd ivdep for q in 1:width
            to[target+q] = ifelse(k == 0, zero(factor), to[target+q]) + factor * from[source+q]
        end
    end
end
