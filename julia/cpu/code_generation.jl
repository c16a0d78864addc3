# A hot kernel as Julia code. Each row goes through one vector loop, with its values in registers.
# An operation that would make that loop scalar splits it, and is a call to its block in between.

"What LLVM can vectorise."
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

is_vectorised(node::Node, nodes::Vector{Node}) =
    node.op in (any(dtype -> dtype <: Complex, operand_dtypes(node, nodes)) ? VECTORISED_COMPLEX : VECTORISED)

value_name(id::Int) = Symbol(:value, id)
slot_name(slot::Int) = Symbol(:slot, slot)

"Code that defines the kernel's function and evaluates to a pointer to it."
function kernel_expression(kernel::Kernel)
    (; body, slot_of), name, code = kernel, gensym(:kernel), Expr(:block)
    nodes = body.nodes
    for slot in 1:kernel.slots
        push!(code.args, :($(slot_name(slot)) = row_at(slots, strides, $slot, row)))
    end
    for (port, id) in enumerate(findall(is_load, nodes))
        nodes[id].op === :uniform && push!(code.args, :($(value_name(id)) = load($(nodes[id].dtype), $(slot_name(port)))))
    end
    start = 1
    for (id, node) in enumerate(nodes)
        is_vectorised(node, nodes) && continue
        operands = Symbol[slot_name(arg == 0 ? 1 : slot_of[arg]) for arg in node.args]
        call = :(call_block($(block_code(node, nodes)), count, $(slot_name(slot_of[id])), $(operands...)))
        push!(code.args, segment_expression(kernel, start:id-1), call)
        start = id + 1
    end
    push!(code.args, segment_expression(kernel, start:length(nodes)))
    definition = :(function $name(rows::Int, count::Int, slots::Ptr{Address}, strides::Ptr{Int})
        for row in 0:rows-1
            $code
        end
        return nothing
    end)
    return Expr(:toplevel, definition, :(@cfunction($name, Cvoid, (Int, Int, Ptr{Address}, Ptr{Int}))))
end

"One vector loop, over the nodes in `ids`. The last of a kernel also merges its results."
function segment_expression((; body, slot_of)::Kernel, ids::UnitRange{Int})
    (; nodes, results), is_last = body, ids.stop == length(body.nodes)
    before, loop, stores, after = Expr(:block), Expr(:block), Expr(:block), Expr(:block)
    loads, at_hand = count(is_load, nodes), Bool[node.op === :uniform for node in nodes]
    merged = findall(index -> slot_of[results[index].node] != loads + index, eachindex(results))
    function value(id::Int)
        at_hand[id] || push!(loop.args, :($(value_name(id)) = load($(nodes[id].dtype), $(slot_name(slot_of[id])), i)))
        at_hand[id] = true
        return value_name(id)
    end
    function is_read_later(id::Int)
        readers = filter(later -> id in nodes[later].args, ids.stop+1:length(nodes))
        nodes[id].op === :uniform && return any(later -> !is_vectorised(nodes[later], nodes), readers)
        return !isempty(readers) || (!is_last && any(index -> results[index].node == id, merged))
    end
    for id in ids
        node = nodes[id]
        node.op === :load && continue
        if node.op !== :uniform
            operands = Symbol[value(arg) for arg in node.args if arg != 0]
            push!(loop.args, :($(value_name(id)) = $(scalar_function(node, nodes))($(operands...))))
            at_hand[id] = true
        end
        if slot_of[id] <= loads + length(results) || is_read_later(id)
            push!(stores.args, :(store!($(slot_name(slot_of[id])), $(value_name(id)), i)))
        end
    end
    for index in (is_last ? merged : Int[])
        (; node, combine, dtype, folds), port, total = results[index], slot_name(loads + index), Symbol(:total, index)
        merge(x::Symbol, at...) = :(store!($port, $(COMBINERS[combine])(load($dtype, $port, $(at...)), $dtype($x)), $(at...)))
        folds || (push!(stores.args, merge(value(node), :i)); continue)
        push!(before.args, :($total = zero($(nodes[node].dtype))))
        push!(stores.args, :($total += $(value(node))))
        push!(after.args, merge(total))
    end
    isempty(stores.args) && return nothing
    return Expr(:block, before, vector_loop(Expr(:block, loop, stores), widest_dtype(nodes)), after)
end

"The dtype that sets a kernel's vector width, unless LLVM may be unable to comply."
widest_dtype(nodes::Vector{Node}) =
    any(node -> node.dtype <: Complex, nodes) ? nothing : any(node -> item_size(node.dtype) == 8, nodes) ? Float64 : Float32
