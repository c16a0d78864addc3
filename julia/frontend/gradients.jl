# Reverse mode. A derivative is one more program around the recorded one, which is expanded only if
# no plan for it is known.

"A float that is no leaf would get no gradient, which is an error unless it is in a struct."
function check_floats(tree::Tree, name::String)
    (; kind, model, children) = tree
    kind === :static && hides_floats(plain(model)) && throw(ArgumentError(
        "$name is a $(type_of(model)), and only Float64, Float32 and their complex numbers have gradients, in tuples, structs, arrays " *
        "and `Dict`s. Convert it, or let the function close over it."))
    for i in (kind === :struct ? (1:0) : eachindex(children))
        is_leaf(children[i]) || check_floats(children[i], name * path_step(tree, i))
    end
end

"Record `call`, which is a function and its arguments, to differentiate it."
function linearise(call::Vector{Any}, ties::Ties)
    arguments = Arguments(call[2:end], is_differentiable)
    check_floats(arguments.tree, "args")
    parent, earlier, given = current_tape(), ties.special_cases - ties.ended_cases, nodes_of(arguments.leaves)
    tape = Tape(; parent, replayed=parent !== nothing && parent.replayed, ties)
    tape.builder.source = parent === nothing ? NO_SOURCE : parent.builder.source
    recording = record_call(call, tape, arguments, ties.shift == 0 ? given : moved(given, ties.shift))
    if ties.special_cases - ties.ended_cases > earlier
        push!(ties.results, floats_of(recording.outputs))
        ties.ended_cases = ties.special_cases - earlier
    end
    ties.shift == 0 && look_for_ties(recording, ties)
    return recording
end

"`values`, given for the leaves `like`, as nodes of their types; `nothing` for a `ZeroTangent` or an integer."
function seeds_for(values::Vector{Any}, like::Vector{Node}, what::String)
    seeds = Vector{Union{Nothing,Node}}(nothing, length(like))
    for (i, (; dtype, shape)) in enumerate(ArrayType[model.type for model in like])
        value = values[i]
        value isa ZeroTangent || !(dtype <: Inexact) ? continue : value isa Number && (value = convert(dtype, value))
        node = node_of(value)
        node.type.shape == shape || throw(DimensionMismatch("$what has the size $((node.type.shape...,)) where its value has $((shape...,))."))
        seeds[i] = with_dtype(node, dtype)
    end
    return seeds
end

"The gradients of `tree`, in which `nothing` is a symbolic zero."
gradients_in(tree::Tree, nodes::Vector{Union{Nothing,Node}}) = assemble_gradient(
    tree, Any[node === nothing ? ZeroTangent() : value_of(node, leaf.kind === :number) for (node, leaf) in zip(nodes, leaf_trees(tree))])

"The function from the gradient of a call's result to those of its arguments."
struct Pullback <: Function
    call::Recording
end

(pullback::Pullback)(cotangent) = untraced(pull_back, pullback.call, cotangent)

function pull_back((; program, operands, arguments, result, outputs)::Recording, cotangent)
    seeds = seeds_for(leaves_like(result, cotangent, "The cotangent"), outputs, "The cotangent")
    backward = Transforms.pullback_program(program, length(leaf_trees(arguments)), Bool[seed !== nothing for seed in seeds])
    return gradients_in(arguments, apply_program(backward, Node[filter(!isnothing, seeds); operands]))
end

Base.show(io::IO, pullback::Pullback) = print(io, "pullback of a function of ", TupleType(IRType[x.type for x in inputs_of(pullback.call)]))
Base.show(io::IO, ::MIME"text/plain", pullback::Pullback) = show(io, pullback)

value_and_pullback(call::Recording, _) = Any[call.value, Pullback(call)]

"What is compared beside a tie: a derivative itself, or a pullback's for one fixed cotangent."
sampled(derivative) = derivative
function sampled(pullback::Pullback)
    (; result, outputs), rng = pullback.call, Xoshiro(0)
    weights = Node[constant(0.5 .+ rand(rng, y.type.dtype <: Complex ? ComplexF64 : Float64, length(y.value)), y.type.shape) for y in outputs]
    return pull_back(pullback.call, assemble_gradient(result, leaf_values(result, weights)))
end

function value_and_gradients(call::Recording, _)
    call.result.kind === :number && type_of(call.value) <: Real || throw(ArgumentError(
        "grad needs a function that returns a Float64 or a Float32, not a $(type_of(call.value)). Use vjp or jacobian."))
    return Any[call.value, pull_back(call, true)]
end
