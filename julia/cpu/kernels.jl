# The arithmetic of a fused loop, over one block of contiguous elements. A kernel knows nothing of
# shapes or strides, so loops with the same structure share one. It starts out interpreted, one
# precompiled block per operation, and is compiled into a single loop once it has proved hot.

"The most elements that a kernel takes at once. Its blocks should stay in the L1 cache."
const BLOCK = 512
const BLOCK_BYTES = sizeof(ComplexF64) * BLOCK + 64  # padded, so that blocks do not share cache sets

"""
Work, in element operations, after which a kernel is compiled: about as long as compiling takes.
Counting work and not time keeps results the same from run to run.
"""
const COMPILE_AFTER = Ref(50_000_000)

"""
What LLVM can vectorise. Anything else calls a scalar library function, which would make a whole
fused loop scalar; interpreted, the other operations keep their vector loops.
"""
const VECTORISED = Set([
    :load, :uniform, :cast, :where, :add, :subtract, :negative, :multiply, :divide, :chain_multiply,
    :chain_divide, :sqrt, :exp, :expm1, :log, :log1p, :tanh, :logaddexp, :absolute, :maximum, :minimum,
    :sign, :floor, :ceil, :trunc, :rint, :less, :less_equal, :equal, :not_equal, :bitwise_and,
    :bitwise_or, :bitwise_xor, :invert, :complex,
])

"The same for complex operands."
const VECTORISED_COMPLEX = Set([
    :cast, :where, :add, :subtract, :negative, :multiply, :chain_multiply, :real, :imag, :conjugate,
    :equal, :not_equal,
])

"What starting one interpreted operation costs, in element operations."
const CALL_COST = 30

"""
One value of a kernel: an operation on earlier ones, a `:load` of a block, or a `:uniform`, which
is one element standing for a whole block. Unused `args` are 0.
"""
struct Node
    op::Symbol
    dtype::DataType
    args::NTuple{3,Int}
end

is_load(node::Node) = node.op === :load || node.op === :uniform

operand_dtypes(node::Node, nodes::Vector{Node}) = DataType[nodes[arg].dtype for arg in node.args if arg != 0]

is_vectorised(node::Node, nodes::Vector{Node}) =
    node.op in (any(dtype -> dtype <: Complex, operand_dtypes(node, nodes)) ? VECTORISED_COMPLEX : VECTORISED)

"A kernel takes one address (a port) for each of its loads, and then one for each of its `results`."
struct KernelBody
    nodes::Vector{Node}
    results::Ints
end

Base.:(==)(a::KernelBody, b::KernelBody) = a.nodes == b.nodes && a.results == b.results
function Base.hash(body::KernelBody, seed::UInt)
    for node in body.nodes
        seed = hash(node.args, hash(node.op, seed))
    end
    return hash_ints(body.results, seed)
end

"A call to a block; or, if `splat`, to a transfer that spreads a uniform over a block."
struct Instruction
    code::Int
    splat::Int  # the item size, or 0
    result::Int
    operands::NTuple{3,Int}
end

mutable struct Kernel
    const body::KernelBody
    const instructions::Vector{Instruction}
    "The ports, and then the interpreter's temporary blocks."
    const slots::Int
    const is_worth_compiling::Bool
    work::Int
    compiled::Ptr{Cvoid}
end

const KERNELS = Dict{KernelBody,Kernel}()

kernel_for(body::KernelBody) = (check_interrupt(); get!(() -> interpreted_kernel(body), KERNELS, body))

function interpreted_kernel(body::KernelBody)
    (; nodes, results) = body
    loads = count(is_load, nodes)
    slots, port = loads + length(results), 0
    slot_of, instructions = zeros(Int, length(nodes)), Instruction[]
    for (id, node) in enumerate(nodes)
        is_load(node) && (port += 1)
        node.op === :load && (slot_of[id] = port; continue)
        result = findfirst(==(id), results)
        slot_of[id] = result === nothing ? (slots += 1) : loads + result
        instruction = if node.op === :uniform
            code = transfer_code(:set, node.dtype, node.dtype)
            Instruction(code, item_size(node.dtype), slot_of[id], (port, port, port))
        else
            dtypes = operand_dtypes(node, nodes)
            operands = map(arg -> arg == 0 ? 1 : slot_of[arg], node.args)
            Instruction(code_of(BLOCKS, block_for(node.op, node.dtype, dtypes)), 0, slot_of[id], operands)
        end
        push!(instructions, instruction)
    end
    is_worth_compiling = length(instructions) > 1 && all(node -> is_vectorised(node, nodes), nodes)
    return Kernel(body, instructions, slots, is_worth_compiling, 0, C_NULL)
end

@inline function run_kernel(kernel::Kernel, count::Int, slots::Ptr{Address})
    if kernel.compiled != C_NULL
        return ccall(kernel.compiled, Cvoid, (Int, Ptr{Address}), count, slots)
    end
    for (; code, splat, result, operands) in kernel.instructions
        to, (a, b, c) = unsafe_load(slots, result), map(slot -> unsafe_load(slots, slot), operands)
        splat == 0 ? call_block(code, count, to, a, b, c) :
        call_transfer(code, Tile(to, 0, splat), Tile(a, 0, 0), 1, count)
    end
end

"Charge a kernel for the run that it is about to make, and compile it if that makes it hot."
@inline function warm!(kernel::Kernel, cost::Int)
    kernel.compiled == C_NULL && kernel.is_worth_compiling || return
    kernel.work += cost * length(kernel.instructions)
    kernel.work >= COMPILE_AFTER[] && compile!(kernel)
    return
end

@noinline function compile!(kernel::Kernel)
    kernel.compiled = Core.eval(@__MODULE__, kernel_expression(kernel.body))
end

"Code that defines the kernel's loop and evaluates to a pointer to it."
function kernel_expression(body::KernelBody)
    name = gensym(:kernel)
    value(id::Int) = Symbol(:value, id)
    scalar(node::Node) = scalar_function(node.op, node.dtype, operand_dtypes(node, body.nodes))
    setup, loop, ports = Expr(:block), Expr(:block), 0
    function next_port()
        port = Symbol(:port, ports += 1)
        push!(setup.args, :($port = unsafe_load(slots, $ports)))
        return port
    end
    for (id, (; op, dtype, args)) in enumerate(body.nodes)
        computed = op === :uniform ? :(load($dtype, $(next_port()))) :
                   op === :load ? :(load($dtype, $(next_port()), i)) :
                   Expr(:call, scalar(body.nodes[id]), Symbol[value(a) for a in args if a != 0]...)
        push!((op === :uniform ? setup : loop).args, :($(value(id)) = $computed))
    end
    foreach(id -> push!(loop.args, :(store!($(next_port()), $(value(id)), i))), body.results)
    heavy = findfirst(n -> !is_load(n) && scalar(n) in COMPUTE_BOUND, body.nodes)
    any(node -> node.dtype <: Complex, body.nodes) && (heavy = nothing)  # LLVM may be unable to comply
    definition = :(function $name(count::Int, slots::Ptr{Address})
        $setup
        $(vector_loop(loop, heavy === nothing ? nothing : body.nodes[heavy].dtype))
        return nothing
    end)
    return Expr(:toplevel, definition, :(@cfunction($name, Cvoid, (Int, Ptr{Address}))))
end
