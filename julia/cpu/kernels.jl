# The arithmetic of a fused loop, over rows of contiguous elements. A kernel knows nothing of
# shapes, so loops with the same structure share one. It starts out interpreted, one precompiled
# block per operation, and is compiled (`code_generation.jl`) once it has proved hot.

"The longest row that a kernel takes. Its blocks should stay in the L1 cache."
const BLOCK = 512
const BLOCK_BYTES = sizeof(ComplexF64) * BLOCK + 64  # padded, so that blocks do not share cache sets

"""
Work, in element operations, after which a kernel is compiled: about as long as compiling takes.
Counting work and not time keeps results the same from run to run.
"""
const COMPILE_AFTER = Ref(150_000_000)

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

scalar_function(node::Node, nodes::Vector{Node}) = scalar_function(node.op, node.dtype, operand_dtypes(node, nodes))
block_code(node::Node, nodes::Vector{Node}) = code_of(BLOCKS, block_for(node.op, node.dtype, operand_dtypes(node, nodes)))

"""
The value of `node`, merged by `combine` into a row of `dtype`; or, if it `folds`, into one element
for the whole row.
"""
struct Result
    node::Int
    combine::Symbol
    dtype::DataType
    folds::Bool
end

"A kernel takes one address (a port) for each of its loads, and then one for each of its `results`."
struct KernelBody
    nodes::Vector{Node}
    results::Vector{Result}
end

Base.:(==)(a::KernelBody, b::KernelBody) = a.nodes == b.nodes && a.results == b.results
function Base.hash(body::KernelBody, seed::UInt)
    for node in body.nodes
        seed = hash(node.args, hash(node.op, seed))
    end
    return foldl((h, result) -> hash(result.node, h), body.results; init=seed)
end

is_compute_bound((; nodes)::KernelBody) =
    any(node -> !is_load(node) && (!is_vectorised(node, nodes) || scalar_function(node, nodes) in COMPUTE_BOUND), nodes)

"A call to a block, or to a transfer whose result and operand have these `steps` between elements."
struct BlockCall
    code::Int
    result::Int
    operands::NTuple{3,Int}
    steps::Union{Nothing,Tuple{Int,Int}}
end

mutable struct Kernel
    const body::KernelBody
    const instructions::Vector{BlockCall}
    "The blocks that would make a compiled loop scalar. They split it into segments, and are called in between."
    const splits::Vector{BlockCall}
    "The slot that holds the row of each node. The ports come first, and then temporary blocks."
    const slot_of::Ints
    const slots::Int
    work::Int
    compiled::Ptr{Cvoid}
end

const KERNELS = Dict{KernelBody,Kernel}()

"Julia never frees native code, so a compiled kernel is kept. The others go when there are this many."
const MAX_COLD_KERNELS = 2000

"How many kernels have been compiled."
const COMPILED = Ref(0)

function kernel_for(body::KernelBody)
    check_interrupt()
    length(KERNELS) > COMPILED[] + MAX_COLD_KERNELS && filter!(entry -> entry[2].compiled != C_NULL, KERNELS)
    return get!(() -> interpreted_kernel(body), KERNELS, body)
end

function interpreted_kernel(body::KernelBody)
    (; nodes, results) = body
    loads = count(is_load, nodes)
    slots, port = loads + length(results), 0
    slot_of, instructions, splits = zeros(Int, length(nodes)), BlockCall[], BlockCall[]
    for (id, node) in enumerate(nodes)
        is_load(node) && (port += 1)
        node.op === :load && (slot_of[id] = port; continue)
        result = findfirst(r -> r.node == id && r.combine === :set, results)
        slot = slot_of[id] = result === nothing ? (slots += 1) : loads + result
        push!(instructions, node.op === :uniform ?
            BlockCall(transfer_code(:set, node.dtype, node.dtype), slot, (port, 1, 1), (item_size(node.dtype), 0)) :
            BlockCall(block_code(node, nodes), slot, map(arg -> arg == 0 ? 1 : slot_of[arg], node.args), nothing))
        is_vectorised(node, nodes) || push!(splits, last(instructions))
    end
    for (index, (; node, combine, dtype, folds)) in enumerate(results)
        slot_of[node] == loads + index && continue
        code, steps = transfer_code(combine, dtype, nodes[node].dtype), (folds ? 0 : item_size(dtype), item_size(nodes[node].dtype))
        push!(instructions, BlockCall(code, loads + index, (slot_of[node], 1, 1), steps))
    end
    return Kernel(body, instructions, splits, slot_of, slots, 0, C_NULL)
end

"Where a `row` of a slot starts. `strides` holds the distance between the rows of each."
@inline row_at(slots::Ptr{Address}, strides::Ptr{Int}, slot::Int, row::Int) =
    unsafe_load(slots, slot) + row * unsafe_load(strides, slot)

@inline function run_instruction((; code, result, operands, steps)::BlockCall, row::Int, count::Int, slots::Ptr{Address}, strides::Ptr{Int})
    to, (a, b, c) = row_at(slots, strides, result, row), map(slot -> row_at(slots, strides, slot, row), operands)
    steps === nothing ? call_block(code, count, to, a, b, c) :
    call_transfer(code, Tile(to, 0, steps[1]), Tile(a, 0, steps[2]), 1, count)
end

@inline function run_kernel(kernel::Kernel, rows::Int, count::Int, slots::Ptr{Address}, strides::Ptr{Int})
    (; compiled, splits) = kernel
    @inline run_segment(segment::Int, first::Int, last::Int) =
        ccall(compiled, Cvoid, (Int, Int, Int, Int, Ptr{Address}, Ptr{Int}), segment, first, last, count, slots, strides)
    if compiled == C_NULL
        for row in 0:rows-1, instruction in kernel.instructions
            run_instruction(instruction, row, count, slots, strides)
        end
    elseif isempty(splits)
        run_segment(0, 0, rows - 1)
    else
        for row in 0:rows-1
            run_segment(0, row, row)
            for (segment, split) in enumerate(splits)
                run_instruction(split, row, count, slots, strides)
                run_segment(segment, row, row)
            end
        end
    end
end

"Charge a kernel for the runs that it is about to make, and compile it if that makes it hot."
@inline function warm!(kernel::Kernel, cost::Int)
    kernel.compiled == C_NULL && cost > 0 || return
    kernel.work += cost * length(kernel.instructions)
    kernel.work >= COMPILE_AFTER[] && compile!(kernel)
    return
end

"Native code from the cache, else as an object for the cache, else from Julia's JIT."
@noinline function compile!(kernel::Kernel)
    key = may_link_kernels() ? kernel_key(kernel.body) : nothing
    if key === nothing || !link!(kernel, cached_object(key))
        f = evaluate_for_kernel(kernel_expression(kernel))
        object = key === nothing ? UInt8[] : object_code(f, SEGMENT_ARGUMENTS)
        if key !== nothing && link!(kernel, object)
            cache_object(key, object)
        else
            kernel.compiled = evaluate_for_kernel(pointer_expression(f))::Ptr{Cvoid}
        end
    end
    COMPILED[] += 1
    return nothing
end

"The kernels whose native code is an object, which no later definition changes."
const LINKED = Kernel[]

function link!(kernel::Kernel, object::Vector{UInt8})
    kernel.compiled = link_object(object)
    kernel.compiled == C_NULL || push!(LINKED, kernel)
    return kernel.compiled != C_NULL
end

"Before a plan runs. The kernels stay hot, so each is compiled again when it is next used."
@inline function unlink_outdated_kernels()
    while !isempty(LINKED) && !may_link_kernels()
        pop!(LINKED).compiled = C_NULL
        COMPILED[] -= 1
    end
end

"What this defines changes no other function, so it starts no new generation."
function evaluate_for_kernel(expression::Expr)
    world = Base.get_world_counter()
    result = Core.eval(@__MODULE__, expression)
    WORKSPACE.kernel_worlds += Base.get_world_counter() - world
    return result
end
