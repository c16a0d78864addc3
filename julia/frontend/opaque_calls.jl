# A call that a program makes in Julia, on plain values, each time that it runs.

"`f` on the flat arrays of a `tree` of arguments."
struct FlatCall <: Function
    f::Any
    tree::Tree
    options::NamedTuple
    "The tree that its result must have."
    result::Tree
end

with_options(options, call::Vector{Any}) = options === (;) ? call : Any[Core.kwcall, options, call...]

"Equal for calls that do the same. A `Tree` compares its model by identity."
call_key(call::FlatCall) = (call_key(call.f), call.tree, call_key(call.options), call.result)
call_key(x) = Tree(:static, x, Tree[])

(call::FlatCall)(arrays::Vector{Any}) = untraced(call_flat, call, arrays)

function call_flat(call::FlatCall, arrays::Vector{Any})
    args = assemble_all(call.tree, Any[leaf.kind === :number ? x[] : x for (x, leaf) in zip(arrays, leaf_trees(call.tree))])
    is_wrapped(leaf::Tree) = !(leaf.model isa Union{Nothing,BitArray})
    takes = any(is_wrapped, leaf_trees(call.result)) ? is_numeric : is_unwrapped
    leaves, tree = flatten(call_value(with_options(call.options, Any[call.f, args...])), takes)
    is_alike(a::Tree, b::Tree) = typeof(a.model) === typeof(b.model) && (!is_wrapped(a) || same_structure(a.model, b.model))
    same_layout(tree, call.result) && all(map(is_alike, leaf_trees(tree), leaf_trees(call.result))) || return nothing
    return push!(Any[x isa Union{Number,Array} ? x : collect(x) for x in leaves], false)
end

"""
Record an opaque call, and return its results. Unless it is part of a rule, it runs even if they are not used: it may
throw, or return other sizes, which the trace has relied on. One more result, which is `false`, is guarded for that.
"""
function record_opaque(tape::Tape, name::String, call::FlatCall, inputs::Vector{Node}, types::Vector{IRType}, why::String)
    (replay = REPLAY[]) === nothing || note_call_out!(replay, reach_of(static_parts!(Any[call.f, call.options], call.tree)))
    opaque = IR.interned_opaque(call_key(call), name, call, IRType[node.type for node in inputs], IRType[types; ArrayType(Bool, Int[])], why)
    results = IR.elements_of(emit(tape.builder, :opaque, Traced[operand_on(tape, node) for node in inputs], Any[opaque]))
    has_failed = pop!(results)
    tape.rule_depth > 0 || call.f isa Backward || guard_against(has_failed)
    return results
end
