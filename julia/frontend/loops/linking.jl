# From staged items to the code of a nest: each variable and each pool of memories gets its arrays.

"Memories that lie in one array of the code for each column. A fresh one has several slots if earlier rounds may still hold it."
struct Pool
    starts::Vector{Pair{Segment,Ints}}
    "The variables that carry a start from one round to the next."
    holders::Vector{Variable}
    arrays::Ints
end

starts_in(pool::Pool, segment::Segment) = pool.starts[findfirst(pair -> pair.first === segment, pool.starts)::Int].second

@kwdef mutable struct Linker
    const stage::Stage
    const vectorises::Bool
    "The constants that are written into the code. The others are inputs, so that it is not compiled again for each."
    const steady::IdSet{Any}
    writer::Nests.Writer = Nests.Writer(IRType[], IRType[])
    const inputs::Vector{Node} = Node[]
    "The array for each `Variable`, `Scalar` and constant input; for a `Segment`, the variable that holds its slot."
    const arrays::IdDict{Any,Int} = IdDict{Any,Int}()
    const pools::IdDict{Segment,Pool} = IdDict{Segment,Pool}()
    const literals::Dict{Int,Any} = Dict{Int,Any}()
end

function foreach_item(f, block::Block)::Nothing
    for item in block.items
        f(item)
        foreach(inner -> foreach_item(f, inner::Block), item.blocks)
    end
end

"A node for each column of an outside memory, as far as it is in use."
function column_nodes(stage::Stage, memory::Memory)
    tape, T, count = stage.tape, element_type(memory), stored_count(memory)
    for vector in stage.growing
        memory_of(vector) === memory && (count = stored_count(vector))
    end
    is_dtype(T) && return Node[node_of(array_at(first_place(memory), [count]))]
    rows = Vector{Any}[add_numbers!(Any[], tape, element(tape, memory, i)) for i in 1:count]
    return Node[node_of(array_of(tape, dtype, [count], Any[row[k] for row in rows])) for (k, dtype) in enumerate(columns_of(T))]
end

"""
The code of `root`. Its outputs are the `wanted` variables, and then the arrays of the pools that hold the `kept` segments.
"""
function linked(l::Linker, root::Block, wanted::Vector{Variable}, kept::Vector{Segment})
    stage, variables, used = l.stage, copy(wanted), copy(kept)
    for block in (stage.preamble, root)
        foreach_item(block) do (; op, place, param, result)::Item
            if op === :literal
                l.literals[result] = param
                param isa Bool || param in l.steady || (l.arrays[param] = length(push!(l.inputs, node_of(param))))
            end
            op === :input && (l.arrays[place] = length(push!(l.inputs, node_of(place))))
            place isa Variable && push!(variables, place)
            op === :call && append!(variables, place)
            place isa Union{Access,Segment} && push!(used, place isa Access ? place.segment : place)
            op === :same && push!(used, place...)
        end
    end
    unique!(variables)
    is_used = IdSet{Segment}(used)
    members = filter(in(is_used), stage.segments)
    sources = IdDict{Segment,Ints}()
    for segment in filter(s -> !s.is_fresh, members)
        nodes = column_nodes(stage, segment.memory)
        sources[segment] = length(append!(l.inputs, nodes)) - length(nodes) .+ eachindex(nodes)
    end
    outputs, locals, roots = IRType[v.type for v in wanted], IRType[], unique!(map(pool_of, [kept; members]))
    for root in roots
        pool = l.pools[root] = Pool(Pair{Segment,Ints}[], filter(v -> v.points_into !== nothing && pool_of(v.points_into) === root, variables), Int[])
        size, own = 0, filter(s -> pool_of(s) === root, members)
        for segment in own
            slots, count = segment.is_fresh ? length(pool.holders) + 1 : 1, stored_count(segment.memory)
            push!(pool.starts, segment => size .+ count .* (0:slots-1))
            size += slots * count
        end
        if length(own) == 1 && !own[1].is_fresh && !is_written(own[1]) && l.inputs[sources[own[1]][1]].type.shape == [size]
            append!(pool.arrays, pop!(sources, own[1]))
            continue
        end
        # The pools of `kept` come first, so the locals are numbered when the outputs are all known.
        list = any(s -> pool_of(s) === root, kept) ? outputs : locals
        for dtype in columns_of(element_type(root.memory))
            push!(list, ArrayType(dtype, [size]))
            push!(pool.arrays, length(l.inputs) + length(outputs) + length(locals))
        end
    end
    w = l.writer = Nests.Writer(IRType[node.type for node in l.inputs], outputs, locals, DataType[value.dtype for value in stage.values])
    foreach(variable -> l.arrays[variable] = Nests.new_local!(w, variable.type), variables)
    for segment in members
        pool = l.pools[pool_of(segment)]
        starts = starts_in(pool, segment)
        length(starts) > 1 && (l.arrays[segment] = Nests.new_variable!(w, Int64))
        for (array, input) in zip(pool.arrays, get(sources, segment, Int[]))
            Nests.for_elements!(w, l.inputs[input].type) do index
                Nests.write!(w, :store, array, Nests.load!(w, input, index), [Nests.sum!(w, index[1], Nests.literal!(w, starts[1]))])
            end
        end
    end
    link_block!(l, stage.preamble)
    link_block!(l, root)
    foreach(i -> Nests.write!(w, :store, length(l.inputs) + i, Nests.load!(w, l.arrays[wanted[i]])), eachindex(wanted))
    return w.code
end

function start_of(l::Linker, segment::Segment)
    haskey(l.arrays, segment) && return Nests.load!(l.writer, l.arrays[segment])
    return Nests.literal!(l.writer, starts_in(l.pools[pool_of(segment)], segment)[1])
end

function link_block!(l::Linker, block::Block)::Nothing
    w = l.writer
    for item in block.items
        (; op, result, args, place, param) = item
        w.source = item.source
        if place isa Access
            at = args[end-place.is_offset:end]
            index = Nests.sum!(w, at[end], place.is_offset ? at[1] : start_of(l, place.segment))
            Nests.add!(w, op, result, op === :store ? [args[1], index] : [index], l.pools[pool_of(place.segment)].arrays[place.column])
        elseif op === :literal && haskey(l.arrays, param)
            Nests.add!(w, :load, result, Int[], l.arrays[param])
        elseif op === :start
            Nests.add!(w, :add, result, [start_of(l, place), Nests.literal!(w, 0)])
        elseif op === :allocate
            haskey(l.arrays, place) && choose_slot!(l, place)
        elseif op === :same
            pool_of(place[1]) === pool_of(place[2]) ? Nests.add!(w, :equal, result, args) : Nests.add!(w, :literal, result, Int[], 0, false)
        elseif op === :call
            Nests.add!(w, op, 0, Int[], 0, IR.Call(param, Int[l.arrays[variable] for variable in place]))
        else
            op === :for && l.vectorises && place === nothing && is_vector_loop!(l, item) && (op = :each)
            blocks = IR.Instructions[Nests.block!(() -> link_block!(l, inner::Block), w) for inner in item.blocks]
            w.source = item.source
            Nests.add!(w, op === :input ? :load : op, result, args, place === nothing ? 0 : l.arrays[place], param, blocks)
        end
    end
end

"Give a fresh `segment` a slot that no variable holds."
function choose_slot!(l::Linker, segment::Segment)
    w, pool = l.writer, l.pools[pool_of(segment)]
    starts, taken = starts_in(pool, segment), Int[Nests.load!(w, l.arrays[holder]) for holder in pool.holders]
    chosen = Nests.literal!(w, starts[end])
    for start in starts[1:end-1]
        candidate = Nests.literal!(w, start)
        is_taken = foldl((a, b) -> Nests.compute!(w, :bitwise_or, Bool, a, b), Int[Nests.compute!(w, :equal, Bool, id, candidate) for id in taken])
        chosen = Nests.compute!(w, :where, Int64, is_taken, chosen, candidate)
    end
    Nests.write!(w, :store, l.arrays[segment], chosen)
end

"Whether no round of `loop` touches what another writes. Where that rests on two variables holding different arrays, a check is added."
function is_vector_loop!(l::Linker, loop::Item)
    items, strides = (loop.blocks[1]::Block).items, Dict{Int,Union{Nothing,Int}}(loop.result => 1)
    for (; op, result, args, place, blocks) in items
        isempty(blocks) && op !== :allocate && op !== :call && !(place isa Variable) || return false
        op === :load && (strides[result] = nothing)
        result != 0 && op !== :load && any(arg -> haskey(strides, arg), args) || continue
        a, b = get(strides, args[1], 0), get(strides, args[end], 0)
        factor = get(l.literals, args[a === 0 ? 1 : end], nothing)
        strides[result] = a === nothing || b === nothing || l.stage.values[result].dtype !== Int64 ? nothing : op === :add ? a + b :
                          op === :subtract ? a - b : op === :multiply && factor isa Int ? (a + b) * factor : nothing
    end
    accesses, apart = filter(item -> item.place isa Access, items), Tuple{Any,Any}[]
    origin(item::Item) = item.place.is_offset ? item.args[end-1] : item.place.segment
    for store in filter(item -> item.op === :store, accesses)
        something(get(strides, store.args[end], 0), 0) != 0 || return false
        for other in accesses
            pool_of(other.place.segment) === pool_of(store.place.segment) && other.place.column == store.place.column || continue
            a, b = origin(store), origin(other)
            any(x -> x isa Int && any(item -> item.result == x, items), (a, b)) && return false
            a === b && other.args[end] != store.args[end] && return false
            a === b || (a isa Segment && b isa Segment) || push!(apart, (a, b))
        end
    end
    w = l.writer
    for pair in unique!(apart)
        first, second = (x isa Segment ? start_of(l, x) : x for x in pair)
        Nests.add!(w, :check, 0, [Nests.compute!(w, :not_equal, Bool, first, second)], 0, IS_ALIASED)
    end
    return any(item -> item.op === :store, accesses)
end

"""
Which arrays of `code`, and which values, depend on the `marked` inputs: with `through_floats`, by way of
a gradient; otherwise in any way, the branches that are taken included.
"""
function dependence(code::Code, marked::Vector{Bool}, through_floats::Bool)
    arrays, values = [marked; fill(false, IR.array_count(code) - length(marked))], fill(false, length(code.dtypes))
    function spread!(block::IR.Instructions, is_steered::Bool)::Nothing
        for instruction in block
            (; op, result, args, array, param) = instruction
            depends = any(arg -> values[arg], args) || (array != 0 && !IR.is_write(instruction) && arrays[array])
            if param isa IR.Call
                (is_steered || any(a -> arrays[a], IR.call_inputs(param))) && (arrays[IR.call_outputs(param)] .= true)
            elseif IR.is_write(instruction)
                arrays[array] |= depends || is_steered
            elseif result != 0
                values[result] |= depends && (!through_floats || passes_gradient(op, code.dtypes[result]))
            end
            foreach(inner -> spread!(inner, is_steered || (depends && !through_floats)), instruction.blocks)
        end
    end
    before = -1
    while count(arrays) + count(values) != before
        before = count(arrays) + count(values)
        spread!(code.body, false)
    end
    return arrays, values
end
