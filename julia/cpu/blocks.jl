# One elementwise primitive over a block of contiguous elements. The blocks for the common dtypes
# are precompiled, which is what lets a new program run without waiting for the compiler.

"A loop of `i` over `1:count` whose iterations LLVM may take to be independent."
vector_loop(body::Expr) = :(
    for i in 1:count
        $body
        $(Expr(:loopinfo, Symbol("julia.ivdep")))
    end
)

"`Block{F, Tuple{operand dtypes...}}()(count, result, a, b, c)`; unused operands are ignored."
struct Block{F,Operands} end

@generated function (::Block{F,Operands})(
    count::Int, result::Address, a::Address, b::Address, c::Address,
) where {F,Operands}
    operands = [:(load($T, $at, i)) for (T, at) in zip(Operands.parameters, (:a, :b, :c))]
    return quote
        $(vector_loop(:(store!(result, $(F.instance)($(operands...)), i))))
        return nothing
    end
end

@generated block_pointer(block::Block) =
    :(@cfunction($(block.instance), Cvoid, (Int, Address, Address, Address, Address)))

@inline call_block(pointer::Ptr{Cvoid}, count::Int, result::Address, a::Address, b::Address, c::Address) =
    ccall(pointer, Cvoid, (Int, Address, Address, Address, Address), count, result, a, b, c)

"The function that computes one element of `op` with a result of `dtype`."
scalar_function(op::Symbol, dtype::DataType) =
    op === :copy ? identity : op === :cast ? Cast{dtype}() : PRIMITIVES[op].scalar

block_for(op::Symbol, dtype::DataType, operands::Vector{DataType}) =
    Block{typeof(scalar_function(op, dtype)),Tuple{operands...}}()
