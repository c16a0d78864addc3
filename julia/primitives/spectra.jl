# Eigenvalues and singular values, and their vectors. The conventions are those of linalg.jl.

using ..IR: op_of, operand, params_of

"`gradient`, shared equally among equal `values`, so that it is the same in any basis of theirs."
function share_among_equals(gradient::Traced, values::Traced)
    equal = as_columns(values) .== as_rows(values)
    equal = cast(equal .| on_diagonal(equal), dtype_of(values))
    axis = [rank_of(values)]
    return reduce_sum(equal .* as_rows(gradient), axis) ./ reduce_sum(equal, axis)
end

# The vector of a simple value has a gradient beside repeated ones, if theirs are not used. A gradient
# of zero does not show that: in the logarithm of the identity matrix, it stands over a gap of zero.
# So the statements that compute the gradient are read, for the zeros that indexing has left in it.

"The most statements that `support` reads."
const LONG_SEARCH = 1000

"These only move and add the elements of their arrays of floats."
const MOVES = (:reshape, :permute, :broadcast_to, :slice, :set_slice, :add_slice, :gather, :scatter, :scatter_add, :reduce_sum)

"An element of their result is zero if those of the operands at these positions are."
const ZERO_WITH = Dict{Symbol,Ints}(
    :add => [1, 2], :subtract => [1, 2], :complex => [1, 2], :where => [2, 3],
    :multiply => [1], :chain_multiply => [1], :divide => [1], :chain_divide => [1],
    :negative => [1], :conjugate => [1], :real => [1], :imag => [1], :cast => [1],
)

no_support(x::Traced) = instantiate(symbolic_zero(x.builder, with_dtype(x.type::ArrayType, Float32)))

"""
An array that is positive where `x` may be other than zero for any floats that it is computed from,
or `nothing` if that is everywhere. `seen` has the answers so far.
"""
function support(x::Traced, seen::Dict{Int,Union{Nothing,Traced}})::Union{Nothing,Traced}
    op = op_of(x)
    (op === :zero || (op === :literal && params_of(x)[2] == 0)) && return no_support(x)
    haskey(seen, x.id) && return seen[x.id]
    rank_of(x) > 0 || op === :cast || return nothing
    dtype_of(x) <: Inexact && length(seen) < LONG_SEARCH || return nothing
    seen[x.id] = nothing
    if op in MOVES
        args, is_everywhere = Traced[], true
        for position in eachindex(x.builder.statements[x.id].args)
            arg = operand(x, position)
            if arg.type isa ArrayType
                found = support(arg, seen)
                is_everywhere &= found === nothing
                arg = found === nothing ? no_support(arg) .+ 1 : found
            end
            push!(args, arg)
        end
        is_everywhere || (seen[x.id] = emit(x.builder, op, args, params_of(x)))
    elseif haskey(ZERO_WITH, op)
        total = no_support(x)
        for position in ZERO_WITH[op]
            found = support(operand(x, position), seen)
            found === nothing && return nothing
            total = total .+ found
        end
        seen[x.id] = total
    end
    return seen[x.id]
end

"Which columns of the matrices that have the gradient `dv` may be used, as a row for each matrix."
function used_columns(dv::Traced)
    found = support(dv, Dict{Int,Union{Nothing,Traced}}())
    return 0 .< column_sums(found === nothing ? no_support(dv) .+ 1 : found)
end

either_is_used(used::Traced) = used .| transpose_matrices(used)

"""
`a[i, j] / (values[j] - values[i])`, with zeros on the diagonal and where neither vector is `used`.
Any other tie is refused, even where `a` is zero.
"""
function divide_by_gaps(a::Traced, values::Traced, used::Traced, reason::Int)
    gaps, needed = as_rows(values) .- as_columns(values), either_is_used(used) .& (~).(on_diagonal(a))
    tied = (abs.(gaps) .<= smallest_gap(a) .* largest_entries(as_rows(values))) .& needed
    return check_defined(ifelse.(needed, a, 0) ./ ifelse.(needed, gaps, 1), tied, reason)
end

column_sums(a::Traced) = as_rows(reduce_sum(a, [rank_of(a) - 2]))

is_row(a::Traced, row::Int) = as_columns(iota(a.builder, shape_of(a)[end-1])) .== row

"""
The gradient `dv` of the unit columns `v`, with the effect of their phases moved to the entries that
set them: LAPACK keeps the `anchor` of each column real. `terms` are the products of everything that
turns with a column and its gradient. What is returned no longer depends on the phases.
"""
function anchor_phases(dv::Traced, v::Traced, anchor::Traced, terms::Traced...)
    is_complex(v) || return dv
    turn = imag.(sum_of(column_sums, terms))
    small = sqrt(rounding_of(v))
    holds = anchor .& (small .< abs.(real.(v))) .& (abs.(imag.(v)) .<= small .* abs.(real.(v)))
    count = column_sums(cast(holds, dtype_of(turn)))
    jumps = (count .== 0) .& (small .* sum_of(largest_entries, terms) .< abs.(turn))
    moved = ifelse.(holds, complex.(0, turn ./ max.(count, 1)), 0) ./ ifelse.(holds, v, 1)
    return check_defined(dv .- moved, jumps, ARBITRARY_PHASE)
end

sum_of(f::Function, parts::Tuple) = mapreduce(f, (a, b) -> a .+ b, parts)

"Ascending eigenvalues, and eigenvectors, of the Hermitian matrix given by a `triangle` of `a`."
@primitive eigh(a::ArrayType, triangle::Int; leading_axes, costly, ambiguous) = begin
    @expect triangle in (LOWER, UPPER) "$triangle is not a triangle"
    TupleType(IRType[real_type(per_matrix(square_type(a), [a.shape[end]])), a])
end
@diffrule eigh(a, triangle) a begin
    0 in shape_of(a) && return ZeroTangent()
    w, v = getindex(y, 0), getindex(y, 1)
    basis = conjugated(v)
    left = basis .* as_rows(share_among_equals(part_or_zeros(dy, y, 0), w))
    dv = part(dy, 1)
    if dv isa Traced
        used = used_columns(dv)
        dv = anchor_phases(dv, v, is_row(v, triangle == LOWER ? 0 : last(shape_of(v)) - 1), dv .* v)
        left = left .+ matmul(basis, divide_by_gaps(matmul(transpose_matrices(v), dv), w, used, TIED_EIGENVALUES))
    end
    da = lower_half(plus_adjoint(matmul(left, transpose_matrices(v))))
    triangle == LOWER ? da : adjoints(da)
end

"Eigenvalues and unit eigenvectors, both complex whatever `a` is."
@primitive eig(a::ArrayType; leading_axes, costly, ambiguous) = begin
    vectors = with_dtype(square_type(a), complex_dtype(a.dtype))
    TupleType(IRType[per_matrix(vectors, [a.shape[end]]), vectors])
end
@diffrule eig(a) a begin
    0 in shape_of(a) && return ZeroTangent()
    w, v = getindex(y, 0), getindex(y, 1)
    dual = inverse_transposed(v)
    left = dual .* as_rows(share_among_equals(part_or_zeros(dy, y, 0), w))
    dv = part(dy, 1)
    if dv isa Traced
        used = used_columns(dv)
        realness = abs.(real.(v)) .- abs.(imag.(v))  # the anchor is the largest entry
        anchor = realness .== as_rows(reduce_max(realness, [rank_of(v) - 2]))
        dv = anchor_phases(dv, v, anchor, dv .* v) .- real.(column_sums(dv .* v)) .* conj.(v)
        left = left .+ matmul(dual, divide_by_gaps(matmul(transpose_matrices(v), dv), w, used, TIED_EIGENVALUES))
    end
    check_defined(matmul(left, transpose_matrices(v)), are_defective(a, w, dual), DEFECTIVE_MATRIX)
end

"Where an eigenvalue is so sensitive that rounding could move it a good part of the way to another."
function are_defective(a::Traced, w::Traced, dual::Traced)
    sensitivity = as_rows(reduce_max(abs.(dual), [rank_of(a) - 2]))
    reach = smallest_gap(a) .* sensitivity .* largest_entries(a)
    apart = (reach .< abs.(as_rows(w) .- as_columns(w))) .| on_diagonal(a)
    return (~).(apart .| (sensitivity .< rounding_of(a)^(-1 / 3)))  # true for NaN
end

"What the singular vectors of `a`, with the gradients `du` and `dv`, add to its gradient."
function gradient_of_singular_vectors(u::Traced, s::Traced, v::Traced, du::Traced, dv::Traced)
    is_tall(x::Traced) = shape_of(x)[end-1] > shape_of(x)[end]
    used = used_columns(du) .| used_columns(dv)
    if is_tall(v)
        du = anchor_phases(du, u, is_row(u, 0), du .* u, dv .* v)
    else
        dv = anchor_phases(dv, v, is_row(v, 0), du .* u, dv .* v)
    end
    u, v = conjugated(u), conjugated(v)
    # A singular value that passes through zero flips one of its two vectors.
    vanishes = used .& (as_rows(s) .<= smallest_gap(s) .* largest_entries(as_rows(s)))
    sizes, sums = ifelse.(used, as_rows(s), 1), ifelse.(either_is_used(used), as_rows(s) .+ as_columns(s), 1)
    u_turn, v_turn = matmul(adjoints(u), du), matmul(adjoints(v), dv)
    turns = minus_adjoint(u_turn) .* as_rows(s) .+ as_columns(s) .* minus_adjoint(v_turn)
    mixing = divide_by_gaps(turns ./ sums, s, used, TIED_SINGULAR_VALUES)
    if is_complex(u)  # the phases of a pair of vectors part as that of their singular value would turn
        mixing = mixing .+ ifelse.(on_diagonal(mixing), minus_adjoint(u_turn .- v_turn), 0) ./ (4 .* sizes)
    end
    left = matmul(u, mixing)
    # The vectors of the longer side may also leave the space that they span.
    is_tall(u) && (left = left .+ (du .- matmul(u, u_turn)) ./ sizes)
    da = matmul(left, adjoints(v))
    is_tall(v) && (da = da .+ matmul(u ./ sizes, adjoints(dv .- matmul(v, v_turn))))
    return check_defined(da, vanishes, TIED_SINGULAR_VALUES)
end

"The thin singular value decomposition `(u, s, vh)`."
@primitive svd(a::ArrayType; leading_axes, costly, ambiguous) = begin
    check_matrices(a)
    rows, columns = a.shape[end-1], a.shape[end]
    count = min(rows, columns)
    TupleType(IRType[per_matrix(a, [rows, count]), real_type(per_matrix(a, [count])), per_matrix(a, [count, columns])])
end
@diffrule svd(a) a begin
    0 in shape_of(a) && return ZeroTangent()
    u, s, vh = getindex(y, 0), getindex(y, 1), getindex(y, 2)
    # At zero a singular value has the kink of `abs`.
    da = conjugated(matmul(u .* as_rows(share_among_equals(part_or_zeros(dy, y, 1), s) .* sign.(s)), vh))
    part(dy, 0) isa ZeroTangent && part(dy, 2) isa ZeroTangent && return da
    du, dv = part_or_zeros(dy, y, 0), adjoints(part_or_zeros(dy, y, 2))
    da .+ gradient_of_singular_vectors(u, s, adjoints(vh), du, dv)
end
