# Division by the sparse matrices and factorisations of SparseArrays, which this package does not load.
# Their products and triangular systems are written in Julia, and need no rule.

home_of(T::Type) = Base.moduleroot(parentmodule(T))

is_sparse(T::Type)::Bool = T <: Union{Adjoint,Transpose,SelfAdjoint} ? is_sparse(fieldtype(T, 1)) : nameof(home_of(T)) === :SparseArrays

"A sparse triangular matrix: its `diagonal`, and the other entries by compressed columns."
struct SparseTriangle{T}
    diagonal::Vector{T}
    starts::Ints
    rows::Ints
    entries::Vector{T}
end

function SparseTriangle(a)
    rest = LinearAlgebra.tril(a, -1) + LinearAlgebra.triu(a, 1)
    return SparseTriangle(Vector(LinearAlgebra.diag(a)), Ints(rest.colptr), Ints(rest.rowval), rest.nzval)
end

"A matrix `a` for which `(row_scales .* a .* transpose(column_scales))[rows, columns]` is `lower * upper`, as those six."
function sparse_parts(f)
    if f isa Union{AdjointFactorization,TransposeFactorization}
        flip, (row_scales, rows, lower, upper, columns, column_scales) = f isa AdjointFactorization ? adjoint : transpose, sparse_parts(parent(f))
        return column_scales, columns, copy(flip(upper)), copy(flip(lower)), rows, row_scales
    end
    units, sparse = ones(real(eltype(f)), LinearAlgebra.checksquare(f)), home_of(typeof(f)).sparse
    LinearAlgebra.issuccess(f) || throw(ArgumentError("The sparse factorisation has failed, so it solves nothing."))
    nameof(typeof(f)) === :UmfpackLU && return f.Rs, f.p, f.L, f.U, f.q, units
    GC.@preserve(f, unsafe_load(pointer(f)).is_ll != 0) && return (lower = sparse(f.L); (units, f.p, lower, copy(lower'), f.p, units))
    both = sparse(f.LD)
    lower = LinearAlgebra.tril(both, -1) + LinearAlgebra.I
    return units, f.p, lower, Diagonal(Vector(LinearAlgebra.diag(both))) * copy(lower'), f.p, units
end

"A copy of the factors of `f`, out of the foreign library's memory."
function sparse_factors(f)
    row_scales, rows, lower, upper, columns, column_scales = sparse_parts(f)
    return row_scales, Ints(rows), SparseTriangle(lower), SparseTriangle(upper), invperm(Ints(columns)), column_scales
end

"A solution that tells one factorisation from another."
fingerprint(f) = f \ sin.(one(real(eltype(f))):size(f, 1))

"CHOLMOD's factors are out of Julia's sight, so a replayed program asks whether they are still the same."
function guard_unchanged!(tape::Tape, f)
    value = invokelatest(fingerprint, f)
    call = FlatCall(fingerprint, Tree(:tuple, nothing, [Tree(:static, f, Tree[])]), (;), Tree(:array, nothing, Tree[]))
    expected = constant(value, [length(value)])
    guard_against(only(record_opaque(tape, "sparse factorisation", call, Node[], IRType[expected.type], "")) .!= operand_on(tape, expected))
end

# A captured loop cannot change a factorisation, since that takes a foreign call.
add_rule((sparse_factors,); serves=:all) do context, (_, f)
    f isa Shadow && cannot_stage()
    tape = tape_of(context)
    tape.replayed && nameof(unwrapped(typeof(f))) === :Factor && guard_unchanged!(tape, f)
    return invokelatest(sparse_factors, f)
end

function substitute_columns!(x::Matrix, (; diagonal, starts, rows, entries)::SparseTriangle, order)
    for column in axes(x, 2), j in order
        known = x[j, column] /= diagonal[j]
        for at in starts[j]:starts[j+1]-1
            x[rows[at], column] -= entries[at] * known
        end
    end
    return x
end

function by_sparse_factors(f, b)
    row_scales, rows, lower, upper, places, column_scales = sparse_factors(f)
    count = length(rows)
    size(b, 1) == count || throw(DimensionMismatch("the matrix has $count rows, and the right side has $(size(b, 1))"))
    x = convert(Matrix{promote_type(eltype(lower.diagonal), eltype(b))}, (row_scales .* b)[rows, :])
    substitute_columns!(substitute_columns!(x, lower, 1:count), upper, count:-1:1)
    y = column_scales .* x[places, :]
    return b isa AbstractVector ? vec(y) : y
end

by_dense(a, b) = Matrix(a) \ b

sparse_lu(a) = LinearAlgebra.lu(float(a isa Union{Adjoint,Transpose,SelfAdjoint} ? home_of(typeof(parent(a))).sparse(a) : a))

"`a \\ b`. A constant square `a` is factorised by its library, and any other is taken as dense."
function divide_by_sparse(context::Context, a, b)
    context isa Path && cannot_stage()
    is_constant = !holds_shadows(context, Any[a]) && allequal(size(a))
    y = interpret(context, is_constant ? Any[by_sparse_factors, invokelatest(sparse_lu, a), b] : Any[by_dense, a, b])
    return dispatch(context, Any[with_derivatives, on_values(context, Any[\, a, b]), y])
end
