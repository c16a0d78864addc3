# QR factorisations and their Householder reflectors, and the pseudoinverse.

"The thin factors of `a`, of any shape."
function thin_qr(a::Traced)
    height, width = shape_of(a)
    height >= width && return IR.elements_of(Primitives.qr(a))
    q = Primitives.getindex(Primitives.qr(Primitives.slice(a, [0, 0], [1, 1], [height, height])), 0)
    return [q, ifelse.(0 .<= diagonal_offsets(a), Primitives.matmul(adjoint_of(q), a), 0)]
end

"For each entry of `a`, its column less its row."
diagonal_offsets(a::Traced) = Primitives.iota(a.builder, shape_of(a)[2]) .- Primitives.as_columns(Primitives.iota(a.builder, shape_of(a)[1]))

"`a` with zeros below it and on its right, up to `shape`."
enlarged(a::Traced, shape::Ints) =
    Primitives.set_slice(Primitives.broadcast_to(IR.literal(a.builder, dtype_of(a), 0), shape), a, [0, 0], [1, 1])

"The packed `factors` of `a` and the `scales` of their reflectors, which Julia has computed, as traced arrays."
reflectors(a, factors, scales) = (factors, scales)

# The reflectors are the lower factor of `I - Q` without pivoting, and their scales are its pivots (Ballard and others, 2014).
add_rule((reflectors,)) do tape, (_, a, factors, scales)
    isempty(scales) && return (factors, scales)
    (q, r), count = thin_qr(traced(tape, a)), length(scales)
    rest = Primitives.cast(diagonal_offsets(q) .== 0, dtype_of(q)) .- q
    top = eliminated(Primitives.slice(rest, [0, 0], [1, 1], [count, count]), Primitives.iota(q.builder, count))
    is_diagonal = Primitives.on_diagonal(top)
    upper = ifelse.(is_diagonal .& (abs.(stop_gradient(top)) .< 0.5), 1, top)
    vectors = reversed_axes(Primitives.solve(reversed_axes(upper), reversed_axes(rest), Primitives.LOWER))
    shape = shape_vector(factors)
    packed = ifelse.(0 .<= diagonal_offsets(traced(tape, a)), enlarged(r, shape), enlarged(vectors, shape))
    return tracked(tape, factors, packed), tracked(tape, scales, Primitives.reduce_sum(ifelse.(is_diagonal, top, 0), [0]))
end

"The packed factors and the scales of `a`, whose `model` is Julia's."
function householder(a::Matrix, model::Matrix, scales::Vector)
    has_same_signs(x) = all(real(LinearAlgebra.diag(LAPACK.geqrf!(copy(x))[1])) .* real(LinearAlgebra.diag(model)) .>= 0)
    is_differentiated(a) && !as_model(has_same_signs, a) && cannot_differentiate("The signs of the QR factors jump at this matrix, so they have no derivative.")
    return reflectors(a, model, scales)
end

reflector_vectors(factors, count::Int) = ifelse.(axes(factors, 1) .== (1:count)', one(eltype(factors)), LinearAlgebra.tril(factors[:, 1:count]))

"The triangle `t` for which the product of the reflectors is `I - v * t * v'`."
mixing(v, scales) = UnitUpperTriangular(scales .* (v' * v)) \ Matrix(Diagonal(scales))

# It cannot fail, and a guard against that would keep the reflectors from being dead code.
add_rule((mixing,)) do tape, call
    return on_whole_arrays(tape, call, call[2:3]) do v, scales
        products = Primitives.as_columns(scales) .* Primitives.matmul(adjoint_of(v), v)
        is_diagonal = Primitives.on_diagonal(products)
        Primitives.solve(ifelse.(is_diagonal, 1, products), ifelse.(is_diagonal, scales, 0), Primitives.UPPER)
    end
end

block_scales(t) = t[[CartesianIndex(mod1(j, size(t, 1)), j) for j in axes(t, 2)]]

function substitute(::typeof(LAPACK.geqrt!), a::AbstractMatrix, width::Integer)
    matrix = Matrix(a)
    model, t = as_model(x -> LAPACK.geqrt!(copy(x), width), matrix)
    isempty(a) && return a, t
    factors, scales = householder(matrix, model, block_scales(t))
    whole = mixing(reflector_vectors(factors, length(scales)), scales)
    for block in Iterators.partition(eachindex(scales), width)
        t[1:length(block), block] = whole[block, block]
    end
    note_origin(copyto!(a, factors), t, matrix)
    return a, t
end

function substitute(::typeof(LAPACK.geqrf!), a::AbstractMatrix)
    matrix = Matrix(a)
    factors, scales = householder(matrix, as_model(x -> LAPACK.geqrf!(copy(x)), matrix)...)
    note_origin(copyto!(a, factors), scales, matrix)
    return a, scales
end

function substitute(::typeof(LAPACK.geqp3!), a::AbstractMatrix)
    order = by_julia(x -> LAPACK.geqp3!(copy(x))[3], Matrix(a))
    return LAPACK.geqrf!(copyto!(a, a[:, order]))..., order
end

"Part `index` of the thin QR factorisation of `a`."
thin_factor(a, index::Int) = (f = qr(a); index == 1 ? Matrix(f.Q) : f.R)

add_rule((tape, call) -> on_whole_arrays(a -> thin_qr(a)[call[3]], tape, call, call[2:2]), (thin_factor,))

"Multiply `c` by the Q of these `factors`, which go with the `companion`."
function reflect!(side, how, factors, companion, scales, c)
    a, height = origin(factors, companion), size(factors, 1)
    if a !== nothing && height <= size(a, 2)
        q = transposed(thin_factor(a, 1), how)
        return copyto!(c, side == 'L' ? q * c : c * q)
    end
    is_differentiated(factors) && any(abs.(stop_gradient(scales[1:min(end, height - 1)])) .< 0.5) && cannot_differentiate(
        "The full Q of a QR factorisation jumps at this matrix, which has zeros below its diagonal. Use the thin one, `Matrix(f.Q)`.")
    v = reflector_vectors(factors, length(scales))
    t = transposed(mixing(v, scales), how)
    return c .-= side == 'L' ? v * (t * (v' * c)) : ((c * v) * t) * v'
end

substitute(::typeof(LAPACK.gemqrt!), side, how, factors, t, c) = reflect!(side, how, factors, t, block_scales(t), c)
substitute(::typeof(LAPACK.ormqr!), side, how, factors, scales, c) = reflect!(side, how, factors, scales, scales, c)

function substitute(::Type{Matrix{T}}, q::Union{LinearAlgebra.QRCompactWYQ{T},LinearAlgebra.QRPackedQ{T}}) where {T<:Inexact}
    a = origin(q.factors, getfield(q, 2))
    return a === nothing ? LinearAlgebra.lmul!(q, Matrix{T}(LinearAlgebra.I, size(q, 1), minimum(size(q.factors)))) : thin_factor(a, 1)
end

add_rule((getproperty,), Tuple{Union{QRCompactWY,QRPivoted},Symbol}) do tape, (_, f, name)
    a = name === :R ? interpret(tape, Any[origin, field(tape, f, 1), field(tape, f, 2)]) : nothing
    return a === nothing ? DECLINED : dispatch(tape, Any[thin_factor, a, 2])
end

function by_qr(f, b)
    a = origin(f.factors, f.T)
    a === nothing && return LinearAlgebra.ldiv(f, b)
    return with_derivatives(as_model(\, f, b), UpperTriangular(thin_factor(a, 2)) \ (thin_factor(a, 1)' * b))
end

function by_pivoted_qr(f, b)
    sorted = origin(f.factors, f.τ)
    a = sorted === nothing ? Matrix(f) : sorted[:, invperm(f.jpvt)]
    return rank(stop_gradient(a)) < minimum(size(a)) ? smallest_solution(a, b) : a \ b
end

function substitute(::typeof(pinv), a::DenseMatrix; options...)
    value, matrix = as_model(x -> pinv(x; options...), a), Matrix(a)
    isempty(a) && return value
    count = rank(stop_gradient(matrix); options...)
    if count < minimum(size(a))
        f = svd(matrix)
        return with_derivatives(value, f.Vt[1:count, :]' * (f.U[:, 1:count]' ./ f.S[1:count]))
    end
    tall = count == size(a, 2) ? matrix : Matrix(a')
    y = UpperTriangular(thin_factor(tall, 2)) \ Matrix(thin_factor(tall, 1)')
    return with_derivatives(value, count == size(a, 2) ? y : y')
end
