# Products of matrices.

const NumberArray = AbstractVecOrMat{<:Element}

"`on_whole_arrays`, which inside a captured loop is a call of the executor."
function on_whole_arrays(build, path::Path, call::Vector{Any}, operands::Vector{Any})
    are_whole(operands) || return DECLINED
    T = RETURN_TYPE(Tuple{Any[dispatch_type(call[i]) for i in eachindex(call)]...})
    is_dtype(T) || (isconcretetype(T) && T <: Array && is_dtype(eltype(T))) || cannot_stage()
    builder, variables, xs = Builder(), Variable[], Traced[]
    builder.source = path.stage.source
    for operand in operands
        array = type_of(operand) <: Array ? operand : interpret(path, Any[collect, operand])
        shape, at = Int[decided(path, size) for size in all_fields(path, field(path, array, 2))], memory_and_position(field(path, array, 1))
        variable = last(push!(variables, Variable(ArrayType(eltype(type_of(array)), [prod(shape)]), nothing)))
        counted!(path, prod(shape)) do inner, i
            add_item!(inner, :store, [staged(inner, element(inner, at.first, integer!(inner, :add, i, at.second))).id, i.id], variable)
        end
        push!(xs, reshaped(IR.input(builder, variable.type), shape))
        path.stage.widest = max(path.stage.widest, prod(shape))
    end
    y = Primitives.cast(build(xs...)::Traced, eltype(T))
    shape, result = T <: Array ? padded(shape_of(y), ndims(T)) : Int[], Variable(ArrayType(eltype(T), [prod(shape_of(y))]), nothing)
    add_item!(path, :call, Int[], push!(variables, result), Passes.finish(IR.make_tuple(builder, [flat(y)])))
    T <: Array || return add_value!(path, :load, T, [staged(path, 0).id], result)
    memory = allocate!(path, Memory{eltype(T)}, prod(shape))
    counted!((inner, i) -> set_element!(inner, memory, integer!(inner, :add, i, 1), add_value!(inner, :load, eltype(T), [i.id], result)), path, prod(shape))
    return build_array(path, memory, shape)
end

build_array(path::Path, memory::Memory, shape::Ints) = build(path, Array{element_type(memory),length(shape)}, Any[first_place(memory), (shape...,)])

"`xs` as matrices of one dtype."
function as_matrices(xs::Traced...)
    dtype = promote_type(map(dtype_of, xs)...)
    return Traced[Primitives.reshape(Primitives.cast(x, dtype <: Inexact ? dtype : Float64), padded(shape_of(x), 2)) for x in xs]
end

matrix_product(a::Traced, b::Traced) = Primitives.matmul(as_matrices(a, b)...)

"From so many multiplications on, a captured loop leaves a product to the executor."
const LARGE_PRODUCT = 1 << 15

"Whether the product of `a` and `b` has sizes that are known and large."
function is_large_product(path::Path, a, b)
    sizes = Any[interpret(path, Any[length, a]), interpret(path, Any[size, b, 2])]
    return !has_shadow(sizes) && sizes[1] * sizes[2] >= LARGE_PRODUCT
end

add_rule((*,), Tuple{NumberArray,NumberArray}; serves=:both) do context, call
    A, B = type_of(call[2]), type_of(call[3])
    (eltype(A) <: Inexact || eltype(B) <: Inexact) && !(A <: Diagonal || B <: Diagonal) || return DECLINED
    context isa Path && (A <: LinearAlgebra.AdjOrTransAbsVec || !is_large_product(context, call[2], call[3])) && return DECLINED
    return on_whole_arrays(matrix_product, context, call, call[2:3])
end

# A structured result is left to its own methods.
const Dense = Union{StridedVecOrMat{<:Inexact},Adjoint{<:Inexact,<:StridedVecOrMat},Transpose{<:Inexact,<:StridedVecOrMat},SubArray{<:Inexact}}

add_rule((mul!,), Tuple{Dense,NumberArray,NumberArray,Element,Element}) do tape, call
    _, c, a, b, alpha, beta = call
    is_writeable(type_of(c)) && are_whole(Any[a, b]) && fits(c, a) && fits(c, b) || return DECLINED
    size(plain(a), 2) == size(plain(b), 1) && (size(plain(c), 1), size(plain(c), 2)) == (size(plain(a), 1), size(plain(b), 2)) || return DECLINED
    xs = Traced[traced(tape, x) for x in call[2:end]]
    # Whatever `c` holds is ignored then, even NaN.
    keeps_nothing, is_unscaled = !(beta isa Shadow) && iszero(beta), !(alpha isa Shadow) && isone(alpha)
    return writing(tape, call, c) do
        old, left, right, factor, weight = Traced[Primitives.cast(x, dtype_of(xs[1])) for x in xs]
        y = reshaped(matrix_product(left, right), shape_of(old))
        is_unscaled || (y = factor .* y)
        keeps_nothing ? y : y .+ weight .* ifelse.((stop_gradient(weight) .== 0) .& (~).(abs.(stop_gradient(old)) .< Inf), 0, old)
    end
end

"`beta * old`, in which a weight of zero hides even NaN."
weighted(beta, old) = beta * ifelse((stop_gradient(beta) == 0) & !(abs(stop_gradient(old)) < Inf), zero(old), old)

function staged_substitute(::typeof(mul!), c::Dense, a::Union{Dense,SelfAdjoint}, b::Union{Dense,SelfAdjoint}, alpha::Element, beta::Element)
    size(a, 2) == size(b, 1) && size(c, 1) == size(a, 1) && size(c, 2) == size(b, 2) || throw(DimensionMismatch())
    (c === a || c === b) && throw(ArgumentError("output matrix must not be aliased with input matrix"))
    note_width(length(a))
    for j in 1:size(b, 2)
        for i in 1:size(a, 1)
            total = zero(eltype(c))
            for k in 1:size(a, 2)
                total += a[i, k] * b[k, j]
            end
            # A product with a boolean looks at the sign of a zero, which would be a tie.
            scaled = alpha === true ? total : alpha * total
            c[i, j] = beta === false ? scaled : scaled + (beta === true ? c[i, j] : weighted(beta, c[i, j]))
        end
    end
    return c
end

add_rule((dot,), Tuple{AbstractArray{<:Inexact},Numbers}) do tape, call
    return on_whole_arrays((a, b) -> Primitives.matmul(as_matrices(Primitives.reshape(Primitives.conjugated(flat(a)), [1, prod(shape_of(a))]), flat(b))...), tape, call, call[2:3])
end

function staged_substitute(::typeof(dot), a::StridedArray{<:Inexact}, b::StridedArray{<:Inexact})
    length(a) == length(b) || throw(DimensionMismatch())
    note_width(length(a))
    total = zero(promote_type(eltype(a), eltype(b)))
    for i in 1:length(a)
        total += conj(a[i]) * b[i]
    end
    return total
end

# The generic one skips zeros.
substitute(::typeof(dot), x::AbstractVector{<:Inexact}, a::Union{Dense,SelfAdjoint,Triangular}, y::AbstractVector{<:Inexact}) = dot(x, a * y)

add_rule((kron,), Tuple{NumberArray,NumberArray}) do tape, call
    eltype(type_of(call[2])) <: Inexact || eltype(type_of(call[3])) <: Inexact || return DECLINED
    return on_whole_arrays(tape, call, call[2:3]) do a, b
        a, b = as_matrices(a, b)
        (m, n), (p, q) = shape_of(a), shape_of(b)
        Primitives.reshape(Primitives.reshape(a, [m, 1, n, 1]) .* Primitives.reshape(b, [1, p, 1, q]), [m * p, n * q])
    end
end
