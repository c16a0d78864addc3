# A call of a function that has a rule. The function runs on plain values, and the call is recorded as
# a `custom_vjp` whose backward program is the traced rule, or an opaque call of it.

"""
    user_rule(f, Val(position), arguments...)

The rule of `f` for an argument, chosen by the plain `arguments`: a function `(dy, y, arguments...)`,
`ZeroTangent()` after `@nodiff`, or `nothing`. The rule of `xs...` is at `Rest{position}()`.
"""
user_rule(f, position, arguments...) = nothing

struct Rest{position} end

"The gradient for one of several arguments that share a rule."
struct OneOf{R} <: Function
    rule::R
    index::Int
    count::Int
end

function (one::OneOf)(args...; options...)
    gradients = one.rule(args...; options...)
    gradients isa ZeroTangent && return gradients
    length(gradients) == one.count || throw(ArgumentError("A rule for $(one.count) arguments returned $(length(gradients)) gradients."))
    return gradients[one.index]
end

"`f` broadcast over its arguments, which has the rules of `f`, broadcast."
struct Each{F} <: Function
    f::F
end
(each::Each)(args...) = broadcast(each.f, args...)

function rule_for(f, position::Int, args::Vector{Any})
    if f isa Each
        rule = rule_for(f.f, position, sample_elements(args))
        return rule isa Function ? Each(rule) : rule
    end
    rule = invokelatest(user_rule, f, Val(position), args...)
    for first in position:-1:1
        rule === nothing || break
        rule = invokelatest(user_rule, f, Rest{first}(), args...)
        rule isa Function && return OneOf(rule, position - first + 1, length(args) - first + 1)
    end
    return rule
end

sample_elements(args::Vector{Any}) = Any[zero(eltype(type_of(args[i]))) for i in eachindex(args)]

"Whether the function of `call` has a rule for the elements of its arguments."
function has_elementwise_rule(call::Vector{Any})
    f, args = call[1], call[2:end]
    f isa Function && @lock(CODE_LOCK, haskey(code_index().rules, typeof(f).name)) && are_whole(args) || return false
    any(i -> rule_for(call[1], i, sample_elements(args)) !== nothing, eachindex(args)) || return false
    # Any other result is made for one element at a time.
    return is_dtype(RETURN_TYPE(Tuple{typeof(f),Any[eltype(type_of(args[i])) for i in eachindex(args)]...}))
end

"What a function with a rule gets as an input of the program. A constant wrapper, such as a sparse matrix, stays as it is."
is_operand(x) = is_stored(x) || (type_of(x) <: AbstractArray && (tape = current_tape()) !== nothing && holds_shadows(tape, Any[x]) && is_numeric(x))

"Give a rule's result the shape and dtype of its argument, undoing any broadcast."
function projected(gradient, type::ArrayType, name::String)
    gradient isa ZeroTangent && return value_of(zeros_node(type), false)
    gradient isa Real && (gradient = convert(type.dtype, gradient))
    type_of(gradient) <: Union{Number,AbstractArray{<:Number}} || throw(ArgumentError("The rule of $name returned a $(type_of(gradient)) for a $type."))
    node = node_of(gradient)
    node.type == type && return value_of(node, false)
    rank = max(length(node.type.shape), length(type.shape))
    given, wanted = padded(node.type.shape, rank), padded(type.shape, rank)
    # A row for a column would broadcast, and be summed into nonsense.
    fits = all(i -> given[i] == wanted[i] || wanted[i] == 1, 1:rank) || all(i -> given[i] == wanted[i] || given[i] == 1, 1:rank)
    fits || throw(DimensionMismatch("The rule of $name returned a $(node.type) for a $type."))
    axes = Int[i - 1 for i in 1:rank if wanted[i] == 1 && given[i] != 1]
    function undo_broadcast(x::Traced)
        x = Primitives.reshape(Primitives.cast(IR.is_complex(x) && type.dtype <: Real ? real.(x) : x, type.dtype), given)
        return Primitives.reshape(isempty(axes) ? Primitives.broadcast_to(x, wanted) : Primitives.reduce_sum(x, axes), type.shape)
    end
    return value_of(only(computed((_, xs) -> [undo_broadcast(xs[1])], [node])), false)
end

"`(dy, y, arguments...) -> gradients` for the leaves of one argument that are `wanted`."
struct Backward <: Function
    name::String
    rule::Any
    argument::Tree
    wanted::Ints
    types::Vector{IRType}
end

(backward::Backward)(args...; options...) = (gradients_by(backward, values(options), Any[args...])...,)

function gradients_by((; name, rule, argument, wanted, types)::Backward, options::NamedTuple, args::Vector{Any})
    gradients = leaves_like(argument, call_value(with_options(options, Any[rule, args...])), "The result of the rule of $name")
    return Any[projected(gradients[wanted[i]], types[i], name) for i in eachindex(wanted)]
end

call_key(backward::Backward) = (call_key(backward.rule), backward.argument, backward.wanted)

"Rules may call functions that have rules, themselves included. Beyond this depth they are not traced."
const MAX_RULE_DEPTH = 3

"A call of a function that has a rule, with the leaves of its arguments and of its result."
struct RuleCall
    f::Any
    options::NamedTuple
    arguments::Tree
    inputs::Vector{Node}
    result::Tree
    outputs::Vector{Node}
end

"The value of `call` by the rules of its function, if that has any for these arguments."
function call_with_rule(tape::Tape, call::Vector{Any})
    given = positional(call)
    f, args, options = given[1], given[2:end], has_keywords(call) ? call[2] : (;)
    plain_args, rules = plain_values(args), Any[]
    for i in eachindex(args)
        push!(rules, rule_for(plain(f), i, plain_args))
    end
    all(isnothing, rules) && return DECLINED
    name = function_name(plain(f))
    release!(tape, Any[options], "is a keyword argument of $name (make it a positional one, which can have a rule)")
    leaves, arguments = flatten_all(args, is_operand)
    inputs, unseen = nodes_of(leaves), static_parts!(Any[f], arguments)
    holds_shadows(tape, unseen) && (any(has_gradient, nodes_in(tape, unseen)) ? refuse_foreign() : release!(tape, unseen, ""))
    # The function gets copies, so that nothing else changes if it writes into them.
    before = Node[constant(node.value, node.type.shape) for node in inputs]
    copies = untraced(assemble_all, arguments, leaf_values(arguments, before))::Vector{Any}
    marks, options = untraced(marks_of, copies), plain(options)
    value = untraced(on_values, tape, with_options(options, Any[plain(f), copies...]))
    same_marks(marks, untraced(marks_of, copies)) ||
        refuse("$name has a rule and writes into an argument, which the rule cannot account for. Give the rule to a function that returns a new array.")
    # The `dy` of a wrapped array is dense, which is a waste if there is none.
    has_slope = any(rule -> rule isa Function, rules)
    results, result = untraced(flatten, value, has_slope ? is_numeric : is_unwrapped)
    for part in static_parts!(Any[], result)
        has_slope && hides_floats(part) && any(has_gradient, inputs) &&
            refuse("$name has a rule and returns a $(typeof(part)), which can have no gradient. Return Float64s or Float32s, in tuples, structs or arrays.")
    end
    recorded = RuleCall(plain(f), options, arguments, inputs, result, untraced(nodes_of, results))
    outputs = leaf_values(result, record_rule_call(tape, recorded, rules, String[string(typeof(a)) for a in plain_args]))
    originals, stand_ins = flatten_all(args, is_stored)[1], untraced(flatten_all, copies, is_stored)[1]
    returned = assemble(result, outputs)
    for (own, output) in zip(untraced(flatten, value, is_stored)[1], flatten(returned, is_stored)[1]), k in eachindex(originals)
        own isa Array && stand_ins[k] isa Array && memory_of(own) === memory_of(stand_ins[k]) && share_writes!(tape, originals[k], output)
    end
    return returned
end

"Have two arrays that Julia would keep in one memory get each other's writes."
function share_writes!(tape::Tape, a::Array, b::Array)
    first, second = memory_of(a), memory_of(b)
    stored_count(a) == stored_count(first) == stored_count(second) > 0 || return
    group = Any[first, second, storage_for!(tape, first).twins...]
    for memory in group
        copy!(storage_for!(tape, memory).twins, Any[other for other in group if other !== memory])
    end
end

function record_rule_call(tape::Tape, call::RuleCall, rules::Vector{Any}, type_texts::Vector{String})
    (; inputs, outputs), builder = call, tape.builder
    source = builder.source
    owners = Int[position for (position, child) in enumerate(call.arguments.children) for _ in leaf_trees(child)]
    wanted = Bool[has_gradient(node) && !(rules[owner] isa ZeroTangent) for (node, owner) in zip(inputs, owners)]
    floats = findall(holds_floats, outputs)
    # Unless the program is replayed, the result is known, and the function need not run again.
    results = !tape.replayed ? Traced[new_input(tape, node) for node in outputs] : record_opaque(
        tape, function_name(call.f), FlatCall(call.f, call.arguments, call.options, call.result), inputs, IRType[y.type for y in outputs], "")
    if any(wanted) && !isempty(floats)
        backward, captured, is_linear = backward_program(tape, call, rules, owners, wanted, type_texts)
        builder.source = source
        own = Traced[i in floats ? Transforms.own_result(y, findfirst(==(i), floats)) : y for (i, y) in enumerate(results)]
        operands = Traced[operand_on(tape, node) for node in [inputs; captured; inputs[wanted]]]
        params = Any[backward, length(floats), is_linear ? Control.LINEAR_RULE : Control.NONLINEAR_RULE]
        results[floats] = IR.elements_of(emit(builder, :custom_vjp, [results[floats]; own; operands], params))
    else
        map!(Primitives.stop_gradient, results, results)
    end
    return Node[node_on(tape, y, node.value) for (y, node) in zip(results, outputs)]
end

"""
The program from the cotangents, the results, the arguments and then some `captured` values to the
`wanted` gradients; those values; and whether it is linear in the cotangents.
"""
function backward_program(parent::Tape, call::RuleCall, rules::Vector{Any}, owners::Ints, wanted::Vector{Bool}, type_texts::Vector{String})
    name, source, is_linear = function_name(call.f), parent.builder.source, true
    cotangents = Node[zeros_node(y.type) for y in call.outputs]
    floats = findall(holds_floats, call.outputs)
    tape = Tape(; parent, replayed=true, isolated=true)
    known = [cotangents[floats]; call.outputs; call.inputs]
    program, operands = recording_on(tape) do
        nodes = Node[input_node(tape, node) for node in known]
        cotangents[floats] = nodes[eachindex(floats)]
        given = [cotangents; nodes[length(floats)+1:end]]
        may_change = Bool[holds_floats(y) || (parent.replayed && leaf.kind === :array) for (y, leaf) in zip(call.outputs, leaf_trees(call.result))]
        is_traced = Bool[map(holds_floats, call.outputs); may_change; map(is_live, call.inputs)]
        tree = Tree(:tuple, nothing, [cotangent_tree(call.result); call.result; call.arguments.children])
        gradients = Traced[]
        for position in unique(owners[wanted])
            leaves = findall(==(position), owners)
            types = IRType[call.inputs[i].type for i in leaves if wanted[i]]
            tape.builder.source = source
            if rules[position] === nothing
                missing_rule = Transforms.MissingRule(IR.missing_rule_text(name, type_texts, position), source)
                opaque = IR.interned_opaque(missing_rule, "missing rule of $name", missing_rule, IRType[], types, "")
                append!(gradients, IR.elements_of(emit(tape.builder, :opaque, Traced[], Any[opaque])))
                continue
            end
            backward = Backward(name, rules[position], call.arguments.children[position], findall(wanted[leaves]), types)
            traced = trace_rule(backward, call.options, tree, given, is_traced, length(floats), parent.replayed)
            if traced isa String
                is_linear = false
                why = "The rule of $name for argument $position cannot be traced, so it has no derivative of its own: $traced"
                flat = FlatCall(backward, tree, call.options, Tree(:tuple, nothing, Tree[Tree(:array, nothing, Tree[]) for _ in types]))
                append!(gradients, record_opaque(tape, "gradient of $name", flat, given, types, why))
            else
                is_linear &= traced.is_linear
                append!(gradients, Passes.outputs_of(tape.builder, traced.program, Traced[operand_on(tape, node) for node in traced.operands]))
            end
        end
        map!(g -> Passes.float_fill(g) === 0.0 ? IR.zeros_like(g) : g, gradients, gradients)
        Passes.finish(IR.make_tuple(tape.builder, gradients)), Vector{Node}(tape.operands)
    end
    return program, operands[length(known)+1:end], is_linear
end

"The tree of `dy`, in which a struct is a named tuple."
function cotangent_tree(tree::Tree)
    is_leaf(tree) && return Tree(tree.kind, nothing, Tree[])
    children = Tree[cotangent_tree(child) for child in tree.children]
    return tree.kind === :struct || tree.kind === :named ? Tree(:fields, fieldnames(tree.model), children) : Tree(tree.kind, tree.model, children)
end

"""
The rule as a program, or why it cannot be one. The first `count` traced leaves of its arguments are
cotangents, which are not known yet; nor are the others if the call is `replayed`.
"""
function trace_rule(
    backward::Backward, options::NamedTuple, tree::Tree, nodes::Vector{Node}, is_traced::Vector{Bool}, count::Int, replayed::Bool,
)
    parent = current_tape()::Tape
    parent.rule_depth < MAX_RULE_DEPTH || return "rules call each other more than $MAX_RULE_DEPTH deep."
    ties = parent.ties.is_checked ? parent.ties : Ties()
    tape = Tape(; parent, replayed=true, isolated=true, rule_depth=parent.rule_depth + 1, ties)
    tape.builder.in_rule, tape.builder.source, keywords = true, parent.builder.source, Ref{NamedTuple}(options)
    debug_state = IR.DEBUG_STATE[]
    # A rule that may catch an error is guarded against it, and so is called on plain values.
    reach = reach_of(Any[backward])
    own, outer = Replay(; reach, guards_domains=reach.catches, logged=nothing), REPLAY[]
    program, operands, has_offset = try
        @with REPLAY => own recording_on(tape) do
            inputs = Node[traced ? input_node(tape, x) : constant(x.value, x.type.shape) for (x, traced) in zip(nodes, is_traced)]
            gradients = nodes_of(gradients_by(backward, keywords[], assemble_all(tree, leaf_values(tree, inputs))))
            Passes.optimise(program_of(tape, gradients)), Vector{Node}(tape.operands), any(g -> any(v -> abs(v) > 0, floats_of([g])), gradients)
        end
    catch error
        error isa InterruptException && rethrow()
        IR.DEBUG_STATE[] = debug_state
        return error isa ProgramError ? first(split(error.message, ". ")) * "." : "it throws a $(nameof(typeof(error))) on traced values."
    end
    own.has_thrown && return "it catches an error that depends on values."
    outer === nothing || (outer.calls_python |= own.calls_python)
    outer !== nothing && own.calls_out && note_call_out!(outer, reach)
    is_cotangent = Bool[i <= count for i in eachindex(operands)]
    unknown = Passes.dependent_statements(program, replayed ? fill(true, length(operands)) : is_cotangent, false)
    any(i -> unknown[i] && Passes.is_guard(program.statements[i]), eachindex(unknown)) &&
        return "it branches on a value that is not known when it is traced. Use `ifelse.`."
    ties.is_checked || ties.special_cases == 0 || return "`iszero` or `isone` picks a special case in it."
    program = Passes.optimise(program; keep_guards=false)
    return (; program, operands, is_linear=!has_offset && Transforms.is_affine(program, is_cotangent))
end
