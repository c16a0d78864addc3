# One elementwise primitive over a block of contiguous elements. The blocks for the common dtypes
# are precompiled, which is what lets a new program run without waiting for the compiler.

"Functions whose cost is arithmetic, not memory traffic."
const COMPUTE_BOUND = (vector_exp, vector_expm1, vector_log, vector_log1p, vector_tanh, logaddexp)

"""
A loop of `i` over `1:count` whose iterations are independent. LLVM avoids 512-bit vectors unless
asked; they pay if the loop is compute-bound on elements of `wide_dtype`.
"""
function vector_loop(body::Expr, wide_dtype::Union{Nothing,DataType})
    hints = Expr(:loopinfo, Symbol("julia.ivdep"))
    if wide_dtype !== nothing
        push!(hints.args, (Symbol("llvm.loop.vectorize.width"), 64 ÷ item_size(wide_dtype)))
        push!(hints.args, (Symbol("llvm.loop.interleave.count"), 2))  # hides the polynomials' latency
    end
    return :(
        for i in 1:count
            $body
            $hints
        end
    )
end

"`Block{F, Tuple{operand dtypes...}}()(count, result, a, b, c)`; unused operands are ignored."
struct Block{F,Operands} end

@generated function (::Block{F,Operands})(
    count::Int, result::Address, a::Address, b::Address, c::Address,
) where {F,Operands}
    f, dtypes = F.instance, Operands.parameters
    operands = [:(load($T, $at, i)) for (T, at) in zip(dtypes, (:a, :b, :c))]
    loop = vector_loop(:(store!(result, $f($(operands...)), i)), f in COMPUTE_BOUND ? dtypes[1] : nothing)
    return :($loop; return nothing)
end

"The function that computes one element of `op` with a result of `dtype`, from these `operands`."
function scalar_function(op::Symbol, dtype::DataType, operands::Vector{DataType})
    op === :cast && return Cast{dtype}()
    return last(operands) <: Complex ? get(COMPLEX_SCALARS, op, PRIMITIVES[op].scalar) : PRIMITIVES[op].scalar
end

block_for(op::Symbol, dtype::DataType, operands::Vector{DataType}) =
    Block{typeof(scalar_function(op, dtype, operands)),Tuple{operands...}}()

function common_blocks()
    blocks = Any[block_for(:cast, to, [from]) for to in COMMON_DTYPES for from in COMMON_DTYPES if to != from]
    for (op, primitive) in PRIMITIVES, dtype in COMMON_DTYPES
        primitive.scalar !== nothing && dtype <: primitive.infer.dtypes || continue
        operands = DataType[primitive.infer.condition && i == 1 ? Bool : dtype for i in 1:primitive.arity]
        push!(blocks, block_for(op, dtype, operands))
    end
    return blocks
end

const BLOCKS = CallTable(common_blocks())

@eval call_block(code::Int, count::Int, result::Address, a::Address, b::Address, c::Address) =
    $(switch(BLOCKS, :count, :result, :a, :b, :c))
