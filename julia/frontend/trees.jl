# Arguments and results are trees: tuples, named tuples, structs, and arrays and dictionaries of these.

"""
Where the leaves of a value lie. `kind` is `:number` or `:array` for a leaf, whose `model` is its
`wrapper_of`; `:tuple`; `:named`, `:dict`, `:list` or `:struct`, whose `model` is the names, the type and
keys, the size or the type; or `:static` for a `model` that holds no leaf.
"""
struct Tree
    kind::Symbol
    model::Any
    children::Vector{Tree}
end

is_leaf(tree::Tree) = tree.kind === :number || tree.kind === :array
leaf_trees(tree::Tree) = leaf_trees!(Tree[], tree)
function leaf_trees!(found::Vector{Tree}, tree::Tree)
    is_leaf(tree) ? push!(found, tree) : foreach(child -> leaf_trees!(found, child), tree.children)
    return found
end

Base.:(==)(a::Tree, b::Tree) = a.kind === b.kind && a.model === b.model && a.children == b.children
Base.hash(tree::Tree, seed::UInt) = foldl((h, child) -> hash(child, h), tree.children; init=hash(objectid(tree.model), seed))

"Whether values with the trees `a` and `b` have their leaves in the same places."
function same_layout(a::Tree, b::Tree)
    a.kind === b.kind && length(a.children) == length(b.children) || return false
    # The parameters of a struct differ while it is traced.
    same_model = a.kind === :struct ? a.model.name === b.model.name : isequal(a.model, b.model)
    return same_model && all(map(same_layout, a.children, b.children))
end

"A leaf is a dense array, but Julia dispatches on LinearAlgebra's wrappers. This names the one of `x`, if any."
@nospecializeinfer function wrapper_of(@nospecialize(x))
    x isa Union{Row,Diagonal,Triangular,SelfAdjoint} || return nothing
    return typeof(x).name.wrapper
end

@nospecializeinfer function rewrapped(@nospecialize(Wrapper), @nospecialize(x))
    Wrapper === nothing && return x
    Wrapper <: Union{Adjoint,Transpose} && return Wrapper(vec(x))
    Wrapper === Diagonal && return Diagonal(diag(x))
    return Wrapper(Wrapper <: Union{Symmetric,Hermitian} ? symmetric_mean(x) : x)
end

"`x`, which is symmetric, read from both triangles so that its gradient is symmetric too."
@nospecializeinfer symmetric_mean(@nospecialize(x)) = eltype(x) <: TracedReal ? (x .+ x') ./ 2 : x

"What is not looked into."
const Atom = Union{Number,AbstractString,Symbol,Type,Module,AbstractRNG,IO,Task,AbstractSet,Ptr,Method,Expr}

"""
    flatten(x, takes=is_numeric) -> (leaves, tree)

The numbers and arrays in `x` that it `takes`, depth first. `assemble` is its inverse.
"""
@nospecializeinfer function flatten(@nospecialize(x), @nospecialize(takes = is_numeric))
    leaves = Any[]
    return leaves, flatten!(leaves, x, takes, Any[])
end

@nospecializeinfer function flatten!(leaves::Vector{Any}, @nospecialize(x), @nospecialize(takes), ancestors::Vector{Any})::Tree
    if takes(x)::Bool
        push!(leaves, x)
        return Tree(x isa Number ? :number : :array, wrapper_of(x), Tree[])
    end
    (x isa Complex || x isa AbstractArray{<:Complex}) && refuse_type(typeof(x))
    kind, model, parts = any(a -> a === x, ancestors) ? (:static, x, Any[]) : parts_of(x)
    before = length(leaves)
    isempty(parts) || length(ancestors) <= IR.MAX_OBJECT_DEPTH || IR.refuse_depth(IR.MAX_OBJECT_DEPTH)
    push!(ancestors, x)
    children = Tree[flatten!(leaves, part, takes, ancestors) for part in parts::Vector{Any}]
    pop!(ancestors)
    return length(leaves) == before && kind !== :tuple ? Tree(:static, x, Tree[]) : Tree(kind, model, children)
end

@nospecializeinfer function parts_of(@nospecialize(x))
    fields() = Any[getfield(x, i) for i in 1:nfields(x)]
    x isa Tuple && return :tuple, nothing, fields()
    x isa NamedTuple && return :named, keys(x), fields()
    x isa Dict && return :dict, (Dict{keytype(x)}, keys(x)...), collect(Any, values(x))
    if x isa Array && !(eltype(x) <: Number) && all(i -> isassigned(x, i), eachindex(x))
        return :list, size(x), vec(collect(Any, x))
    end
    is_whole = !(x isa Atom || x isa DenseArray) && all(i -> isdefined(x, i), 1:nfields(x))
    return is_whole ? (:struct, typeof(x), fields()) : (:static, x, Any[])
end

"""
    assemble(tree, leaves; as_gradient=false)

The value with the shape of `tree` and these `leaves`. In a gradient, a struct becomes a named tuple
of its fields, and whatever is not differentiated becomes `nothing`.
"""
assemble(tree::Tree, leaves::Vector; as_gradient::Bool=false) = assemble!(tree, reverse!(collect(Any, leaves)), as_gradient)

function assemble!(tree::Tree, remaining::Vector{Any}, as_gradient::Bool)
    (; kind, model) = tree
    is_leaf(tree) && return as_gradient ? pop!(remaining) : rewrapped(model, pop!(remaining))
    kind === :static && return as_gradient ? nothing : model
    parts = Any[assemble!(child, remaining, as_gradient) for child in tree.children]
    kind === :tuple && return (parts...,)
    kind === :named && return NamedTuple{model}((parts...,))
    kind === :list && return reshape(Vector{common_type(parts)}(parts), model)
    kind === :dict && return model[1]{common_type(parts)}(model[i+1] => parts[i] for i in eachindex(parts))
    return as_gradient ? NamedTuple{fieldnames(model)}((parts...,)) : new_struct(model, parts)
end

common_type(parts::Vector{Any}) = foldl((T, part) -> typejoin(T, typeof(part)), parts; init=Union{})

@nospecializeinfer holds_tracers(@nospecialize(x)) = x isa Tracer || !isempty(flatten(x, v -> v isa Tracer)[1])

"""
A struct like `T` with other `fields`, and the type parameters that these need. No constructor runs:
one might transform fields that it has transformed before.
"""
function new_struct(T::DataType, fields::Vector{Any})
    is_traced = any(holds_tracers, fields)
    generic = Base.unwrap_unionall(T.name.wrapper)::DataType
    parameters = map(collect(Any, generic.parameters), collect(Any, T.parameters)) do variable, old
        field = findfirst(i -> fieldtype(generic, i) === variable, eachindex(fields))
        field === nothing || !isconcretetype(old) ? (is_traced ? traced_type(old) : plain_type(old)) : typeof(fields[field])
    end
    S = try
        isempty(parameters) ? T : T.name.wrapper{parameters...}
    catch error
        error isa TypeError ? refuse_bound(T) : rethrow()
    end
    converted = map(eachindex(fields)) do i
        F = fieldtype(S, i)
        fits = fields[i] isa F || !(F <: Union{AbstractFloat,AbstractArray{<:AbstractFloat}}) || !holds_tracers(fields[i])
        fits ? Ref{Any}(convert(F, fields[i])) : refuse_field(T, i)
    end
    values = Any[box[] for box in converted]
    return ccall(:jl_new_structv, Any, (Any, Ptr{Any}, UInt32), S, values, length(values))
end

"""
The parts of `x` at the leaves of `tree`, as in a gradient for it. `ZeroTangent()` and `nothing`
stand for any part, as does a field that a named tuple leaves out.
"""
@nospecializeinfer function leaves_like(tree::Tree, @nospecialize(x), what::String, found::Vector{Any}=Any[])
    (; kind, model, children) = tree
    kind === :static && return found
    (x === nothing || x isa ZeroTangent) && return append!(found, Any[ZeroTangent() for _ in leaf_trees(tree)])
    is_leaf(tree) && return push!(found, x)
    names = kind === :named ? model : kind === :struct ? fieldnames(model) : nothing
    parts = if names !== nothing && !(x isa Union{Tuple,Number,AbstractArray}) && issubset(propertynames(x), names)
        Any[hasproperty(x, name) ? getproperty(x, name) : nothing for name in names]
    elseif kind === :dict && x isa AbstractDict && issubset(keys(x), model[2:end])
        Any[get(x, key, nothing) for key in model[2:end]]
    elseif kind in (:tuple, :list) && x isa Union{Tuple,AbstractArray} && length(x) == length(children)
        Any[part for part in x]
    else
        throw(ArgumentError("$what is a $(typeof(x)) where it should have the $(length(children)) part(s) of its value."))
    end
    foreach(i -> leaves_like(children[i], parts[i], what, found), eachindex(children))
    return found
end

"How to reach each leaf of `tree` from a value called `name`."
function leaf_paths(tree::Tree, name::String)
    (; kind, model) = tree
    is_leaf(tree) && return [name]
    step(i::Int) = kind === :named ? ".$(model[i])" : kind === :struct ? ".$(fieldname(model, i))" :
                   kind === :dict ? "[$(repr(model[i+1]))]" : "[$i]"
    return String[path for (i, child) in enumerate(tree.children) for path in leaf_paths(child, name * step(i))]
end
