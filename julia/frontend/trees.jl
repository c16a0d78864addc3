# Arguments and results are trees: tuples, named tuples, structs, and arrays and dictionaries of these.

"""
Where the leaves of a value lie. `kind` is `:number` or `:array` for a leaf, whose `model` is `nothing` or the wrapped
array that it was; `:tuple`, `:named` or `:struct`, whose `model` is the type; `:list`, whose `model` is the element type and
the size; `:fields`, for a named tuple whose `model` is only its names; `:dict`; `:cycle`, for the container so many levels up; or `:static`, for a `model` that holds no leaf.
"""
struct Tree
    kind::Symbol
    model::Any
    children::Vector{Tree}
end

"The model of a dictionary: a copy, which keeps its order, and where in that its keys are."
struct Keys
    dictionary::Dict
    keys::Vector{Any}
    slots::Ints
end

is_leaf(tree::Tree) = tree.kind === :number || tree.kind === :array
leaf_trees(tree::Tree) = leaf_trees!(Tree[], tree)
function leaf_trees!(found::Vector{Tree}, tree::Tree)
    is_leaf(tree) ? push!(found, tree) : foreach(child -> leaf_trees!(found, child), tree.children)
    return found
end

same_model(a, b) = a === b || (a isa Keys && b isa Keys && typeof(a.dictionary) === typeof(b.dictionary) && isequal(a.keys, b.keys))

Base.:(==)(a::Tree, b::Tree) = a.kind === b.kind && same_model(a.model, b.model) && a.children == b.children
Base.hash(tree::Tree, seed::UInt) = foldl((h, child) -> hash(child, h), tree.children; init=hash(tree.model isa Keys ? 0 : objectid(tree.model), seed))

"Whether values with the trees `a` and `b` have their leaves in the same places."
function same_layout(a::Tree, b::Tree)
    a.kind === b.kind && length(a.children) == length(b.children) || return false
    is_same = is_leaf(a) || a.kind === :tuple || same_model(a.model, b.model) || (a.kind === :static && isequal(a.model, b.model) === true) ||
              (a.kind === :named && fieldnames(a.model) === fieldnames(b.model))
    return is_same && all(map(same_layout, a.children, b.children))
end

"Whether `x` is a number or an `Array` of numbers. Wrappers of these are then taken apart like any struct."
is_stored(x) = is_dtype(type_of(x)) || (x isa Array && is_dtype(element_type(x)))
is_unwrapped(x) = is_stored(x) || x isa BitArray

"Whether `x` is a number or any array of numbers that can be made again with others."
function is_numeric(x)
    is_unwrapped(x) && return true
    T = type_of(x)
    return T <: AbstractArray && is_dtype(eltype(T)) && eltype(T) <: Inexact && is_rebuildable(plain(x))
end

is_differentiable(x) = type_of(x) <: Union{Inexact,AbstractArray{<:Inexact}} && is_numeric(x)

"The same for a result, which may also be like `[x[1], 0]`, or a comprehension whose branches differ in type."
function is_numeric_result(x)
    x isa Array && !isconcretetype(element_type(x)) || return is_numeric(x)
    items = elements_in(current_tape(), x)
    return all(i -> is_dtype(type_of(items[i])), eachindex(items)) && any(i -> type_of(items[i]) <: Inexact, eachindex(items))
end

"What is not looked into, besides Julia's own numbers."
const Atom = Union{AbstractString,Symbol,Type,Module,AbstractRNG,IO,Task,AbstractSet,Ptr,Method,Expr,Scalar,Derived,Memory}

"A number of the user's, such as a quantity with a unit, is a struct like any other."
is_julias_number(T) = is_dtype(T) || (T <: Number && isconcretetype(T) && all(name -> is_library(name.module), names_in!(Core.TypeName[], T)))

"Whether `x`, which has no leaves, is or holds numbers that would seem to have a gradient."
function hides_floats(x, depth::Int=0)::Bool
    x isa Number && return !(x isa Integer)
    x isa AbstractArray && isconcretetype(eltype(x)) && eltype(x) <: Number && return !isempty(x) && !(eltype(x) <: Integer)
    parts = x isa AbstractDict ? values(x) : x isa Array ? elements_in(nothing, x) : x isa Union{Tuple,NamedTuple,AbstractSet} ? x : ()
    return depth < 16 && any(part -> hides_floats(part, depth + 1), collect(Any, parts))
end

"Each way to an object gets a copy of it, and the ways through a graph with cycles soon are too many."
const MAX_WAYS = 1000

@kwdef mutable struct Flattening
    const takes::Function
    const tape::MaybeTape = current_tape()
    const leaves::Vector{Any} = Any[]
    const ancestors::Vector{Any} = Any[]
    "The outermost of them that the part which is being looked into leads back to."
    reached::Int = typemax(Int)
    "The trees of each mutable container that holds leaves, one for each time that it occurs."
    const containers::IdDict{Any,Vector{Tree}} = IdDict{Any,Vector{Tree}}()
end

"""
    flatten(x, takes=is_numeric) -> (leaves, tree)

The numbers and arrays in `x` that it `takes`, depth first. `assemble` is its inverse.
"""
function flatten(x, takes::Function=is_numeric)
    state = Flattening(; takes)
    return state.leaves, flatten!(state, x)
end

"The same for the arguments of a call, as a tuple of them."
flatten_all!(state::Flattening, items::Vector{Any}) = Tree(:tuple, nothing, Tree[flatten!(state, items[i]) for i in eachindex(items)])

function flatten_all(items::Vector{Any}, takes::Function=is_numeric)
    state = Flattening(; takes)
    return state.leaves, flatten_all!(state, items)
end

function flatten!(state::Flattening, x)::Tree
    (; leaves, ancestors) = state
    if !(x isa Derived) && state.takes(x)::Bool
        push!(leaves, x)
        (x isa Array || type_of(x) <: Number) && return Tree(x isa Array ? :array : :number, nothing, Tree[])
        state.tape === nothing || x isa BitArray || fix_structure!(state.tape, x)
        return Tree(:array, plain(x), Tree[])
    end
    for level in eachindex(ancestors)
        ancestors[level] === x && ismutable(x) || continue
        state.reached = min(state.reached, level)
        return Tree(:cycle, length(ancestors) - level, Tree[])
    end
    kind, model, parts = branches_of(state.tape, x)
    isempty(parts) || length(ancestors) <= IR.MAX_OBJECT_DEPTH || IR.refuse_depth(IR.MAX_OBJECT_DEPTH)
    before, outer, state.reached = length(leaves), state.reached, typemax(Int)
    push!(ancestors, x)
    children = Tree[flatten!(state, parts[i]) for i in eachindex(parts)]
    pop!(ancestors)
    is_static = kind === :static || (length(leaves) == before && kind !== :tuple && state.reached > length(ancestors))
    is_in_cycle, state.reached = state.reached <= length(ancestors), min(outer, state.reached)
    is_static && return Tree(:static, x, Tree[])
    tree = Tree(kind, model, children)
    if !(x isa Shadow) && ismutable(x) && length(push!(get!(Vector{Tree}, state.containers, x), tree)) > MAX_WAYS && is_in_cycle
        refuse("A $(typeof(x)) is reached in over $MAX_WAYS ways through objects that refer to each other. " *
               "Pass their floats as arguments, and let the function close over the rest.")
    end
    return tree
end

function branches_of(tape::MaybeTape, x)::Tuple{Symbol,Any,Vector{Any}}
    T = type_of(x)
    (x isa Atom || is_julias_number(T) || Base.moduleroot(T.name.module) === PyJDiff) && return (:static, nothing, Any[])
    if x isa Dict
        slots, names, values = Int[], Any[], Any[]
        for slot in 1:stored_count(x.slots)
            Base.isslotfilled(x, slot)::Bool || continue
            push!(slots, slot), push!(names, decided(tape, element(tape, x.keys, slot))), push!(values, element(tape, x.vals, slot))
        end
        return (:dict, Keys(copy(x), names, slots), values)
    end
    x isa Array && is_julias_number(element_type(x)) && return (:static, nothing, Any[])
    parts = x isa Array ? elements_in(tape, x) : all_fields(tape, x)
    x isa Array && return (:list, Pair{Any,Any}(element_type(x), getfield(x, :size)), parts)
    return (T <: Tuple ? :tuple : T <: NamedTuple ? :named : :struct, T, parts)
end

@kwdef struct Assembly
    "The leaves that are still to be placed, last first."
    remaining::Vector{Any}
    tape::MaybeTape = current_tape()
    ancestors::Vector{Any} = Any[]
    "What each tree has become, if this is a copy of the arguments of a call."
    made::Union{Nothing,IdDict{Tree,Any}} = nothing
end

"The value with the shape of `tree` and these `leaves`. No constructor runs: one might transform fields that it has transformed before."
assemble(tree::Tree, leaves::Vector{Any}) = assemble!(Assembly(; remaining=reverse(leaves)), tree)

"The same for the arguments of a call."
assemble_all!(state::Assembly, tree::Tree) = Any[assemble!(state, child) for child in tree.children]
assemble_all(tree::Tree, leaves::Vector{Any}) = assemble_all!(Assembly(; remaining=reverse(leaves)), tree)

function assemble!(state::Assembly, tree::Tree)
    (; kind, model, children), (; tape, ancestors) = tree, state
    kind === :static && return model
    kind === :cycle && return ancestors[end-model::Int]
    if is_leaf(tree)
        x = model === nothing ? pop!(state.remaining) : array_like(model, node_of(pop!(state.remaining)), state.made !== nothing)
    else
        x = kind === :dict ? copy(model.dictionary) : kind === :list ? new_array(model.first, Int[model.second...]) :
            model isa DataType && ismutabletype(model) ? blank_struct(model) : nothing
        push!(ancestors, x)
        parts = assemble_all!(state, tree)
        pop!(ancestors)
        for i in (x === nothing ? (1:0) : eachindex(parts))
            parts[i] === UNSET ? nothing : kind === :struct ? set_field!(tape, x, i, parts[i]) :
            kind === :list ? set_element!(tape, memory_of(x), i, parts[i]) : set_element!(tape, x.vals, model.slots[i], parts[i])
        end
        x === nothing && (x = kind === :tuple ? tuple_of(tape, parts) : kind === :fields ? named_tuple_of(tape, model, parts) :
                              build(tape, model, defined_fields(parts)))
    end
    state.made === nothing || (state.made[tree] = x)
    return x
end

path_step((; kind, model)::Tree, i::Int) = kind === :named || kind === :struct ? ".$(fieldname(model, i))" : kind === :dict ? "[$(repr(model.keys[i]))]" : "[$i]"

"How to reach each leaf of `tree` from a value called `name`."
leaf_paths(tree::Tree, name::String) =
    is_leaf(tree) ? [name] : String[path for (i, child) in enumerate(tree.children) for path in leaf_paths(child, name * path_step(tree, i))]

"The numbers and the new arrays that `nodes` are, for the leaves of `tree`."
leaf_values(tree::Tree, nodes::Vector{Node}) = Any[value_of(node, leaf.kind === :number) for (node, leaf) in zip(nodes, leaf_trees(tree))]

nodes_of(leaves::Vector{Any}) = Node[node_of(leaves[i]) for i in eachindex(leaves)]

"Something that differs, by `same_marks`, if `x` is written into."
function marks_of(x)
    (leaves, tree), tape, marks = flatten(x, is_stored), current_tape(), Any[]
    for leaf in leaves
        leaf isa Array || (push!(marks, leaf isa Scalar && holds_floats(leaf.node) ? Pair{Any,Int}(leaf.value, leaf.node.id) : plain(leaf)); continue)
        storage = tape === nothing ? nothing : storage_of(tape.session, memory_of(leaf))
        push!(marks, objectid(leaf), getfield(leaf, :size), copied(leaf))
        storage === nothing || push!(marks, storage, storage.writes)
    end
    for part in static_parts!(Any[], tree)
        part isa Array ? push!(marks, copy(part)) : part isa Dict && push!(marks, part.age)
    end
    return Pair{Tree,Vector{Any}}(tree, marks)
end

same_marks(a::Pair{Tree,Vector{Any}}, b::Pair{Tree,Vector{Any}}) = same_layout(a.first, b.first) && length(a.second) == length(b.second) &&
    all(i -> a.second[i] isa Array ? same_elements(a.second[i], b.second[i]) : a.second[i] === b.second[i], eachindex(a.second))
