# Forward mode and whole Jacobians, by the transforms that Python uses too.

has_forward_mode(call::Recording) = !IR.contains_statement(Control.has_nonlinear_rule, call.program)

function value_and_tangent(call::Recording, tangents)
    has_forward_mode(call) || refuse(
        "Forward mode is derived from the rules, and one of them cannot be traced or is not linear in `dy`. Use vjp, grad or jacobian.")
    seeds = seeds_for(leaves_like(call.arguments, tangents, "The tangent"), inputs_of(call), "The tangent")
    forward = Transforms.forward_program(call.program, length(seeds); moving=Bool[seed !== nothing for seed in seeds])
    changes = dense_outputs(forward, Node[filter(!isnothing, seeds); call.operands])
    leaves = Union{Nothing,Node}[holds_floats(y) ? popfirst!(changes) : nothing for y in call.outputs]
    return Any[call.value, gradients_in(call.result, leaves)]
end

"In a pair, as the other transforms give their derivatives."
function whole_jacobian(call::Recording, _)
    count = length(inputs_of(call))
    all(holds_floats, call.outputs) || throw(ArgumentError("A Jacobian needs a result of floats, but it holds integers or booleans."))
    has_complex(nodes::Vector{Node}) = any(node -> node.type.dtype <: Complex, nodes)
    has_complex(inputs_of(call)) && has_complex(call.outputs) && throw(ArgumentError(
        "A complex result has no Jacobian for a complex argument. Pass its two parts as real arguments, or use jvp."))
    nodes = dense_outputs(Transforms.jacobian_program(call.program, count, has_forward_mode(call)), call.operands)
    blocks = Any[value_of(node, isempty(node.type.shape)) for node in nodes]
    tree = length(call.arguments.children) == 1 ? call.arguments.children[1] : call.arguments
    rows = Any[assemble_gradient(tree, blocks[(j-1)*count+1:j*count]) for j in eachindex(call.outputs)]
    return Any[nothing, assemble_gradient(call.result, rows)]
end

struct JacobianOf <: Function
    f::Any
end
(of::JacobianOf)(args...) = jacobian(of.f, args...)
