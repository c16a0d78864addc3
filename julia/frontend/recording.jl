"One call of a function: its `program`, from the arrays of `operands` to the tuple of `outputs`, which are the leaves of its `value`."
struct Recording
    program::Program
    "The leaves of the arguments, and then the constants and the values of enclosing traces that it read."
    operands::Vector{Node}
    arguments::Tree
    result::Tree
    outputs::Vector{Node}
    value::Any
end

inputs_of(call::Recording) = call.operands[1:length(leaf_trees(call.arguments))]

"The arguments of a call, and the trees among them that share memory with another, by the path of that one."
struct Arguments
    leaves::Vector{Any}
    tree::Tree
    shared::IdDict{Tree,String}
end

function Arguments(items::Vector{Any}, takes::Function)
    state, shared = Flattening(; takes), IdDict{Tree,String}()
    tree, leaves = flatten_all!(state, items), state.leaves
    for trees in values(state.containers), part in (length(trees) > 1 ? trees : Tree[])
        shared[part] = "another part of the arguments"
    end
    arrays = filter(i -> type_of(leaves[i]) <: AbstractArray, eachindex(leaves))
    addresses = Dict{UInt,Ints}()
    for i in arrays, address in (length(arrays) > 1 ? Base.dataids(plain(leaves[i])) : ())
        push!(get!(Ints, addresses, address), i)
    end
    for group in values(addresses), i in group, j in group
        i != j && Base.mightalias(plain(leaves[i]), plain(leaves[j])) && (shared[leaf_trees(tree)[i]] = leaf_paths(tree, "args")[j])
    end
    return Arguments(leaves, tree, shared)
end

"Call `callee[1]` on `tape`, with a traced copy of the `arguments` whose leaves are `given`."
function record_call(callee::Vector{Any}, tape::Tape, arguments::Arguments, given::Vector{Node}=nodes_of(arguments.leaves))
    tape_for(given)  # refuses what belongs to another task
    (; tree, shared) = arguments
    return recording_on(tape) do
        copies = Assembly(; remaining=reverse!(leaf_values(tree, Node[input_node(tape, node) for node in given])), made=IdDict{Tree,Any}())
        call = append!(callee[1:1], assemble_all!(copies, tree))
        marks = IdDict{Tree,Any}(part => marks_of(copies.made[part]) for part in keys(shared))
        value = call_value(call)
        # A write would have shown in the other part too, but not in that one's copy.
        for (part, before) in marks
            same_marks(before, marks_of(copies.made[part])) ||
                refuse("The function writes into an argument that shares its memory with $(shared[part]). Pass a `copy` of one, or pass it once.")
        end
        tape.builder.source = NO_SOURCE
        results, result = flatten(value, is_numeric_result)
        outputs = nodes_of(results)
        tape_for(outputs)
        Recording(program_of(tape, outputs), Vector{Node}(tape.operands), tree, result, outputs, tape.parent === nothing ? plain(value) : value)
    end
end

"Add what a function gets of its arguments as it is: the types of their structs, and all that is not a leaf."
function static_parts!(found::Vector{Any}, tree::Tree)
    (tree.kind === :static || tree.kind === :struct) && push!(found, tree.model)
    tree.kind === :array && tree.model !== nothing && push!(found, typeof(tree.model))
    return foldl(static_parts!, tree.children; init=found)
end
