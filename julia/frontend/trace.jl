"What [`trace`](@ref) returns. Its `program` takes the arguments and then the `constants`."
mutable struct TracedFunction
    const f::Any
    "The arguments that it is traced on."
    const samples::Vector{Any}
    program::Program
    constants::Vector{Node}
    arguments::Tree
    result::Tree
    "The state and the generation of functions that the program is for. Python's state cannot be checked from here."
    snapshot::Union{Nothing,Snapshot}
    generation::UInt
    "Whether `iszero` or `isone` met its value, so that the program may lack terms that a derivative needs."
    has_special_case::Bool
    TracedFunction(f, samples::Vector{Any}) = retrace!(new(f, samples))
end

"The `leaves` of `tree`, taken from the end, as nested tuples."
nested_type(tree::Tree, leaves::Vector{IRType})::IRType =
    is_leaf(tree) ? pop!(leaves) : TupleType(IRType[nested_type(child, leaves) for child in tree.children if !isempty(leaf_trees(child)) || child.kind === :tuple])

"`trace`, of a function and its arguments."
function traced_function(call::Vector{Any})
    leaves, arguments = flatten_all(call[2:end])
    samples = Node[constant(node.value, node.type.shape) for node in nodes_of(leaves)]
    return TracedFunction(call[1], untraced(assemble_all, arguments, leaf_values(arguments, samples)))
end

function retrace!(traced::TracedFunction)
    arguments = Arguments(traced.samples, is_numeric)
    reach = reach_of(static_parts!(Any[traced.f], arguments.tree))
    replay, tape = Replay(; reach, guards_domains=reach.catches || guards_domains()), Tape(; replayed=true, isolated=true, ties=Ties())
    (; program, operands, result) = @with REPLAY => replay record_call(Any[traced.f], tape, arguments)
    reason = any(part -> leads_to_nodes_of(tape, part), static_parts!(Any[], result)) ? "returns traced values in an object that cannot be made again" :
             obstacle(replay, tape)
    reason === nothing || refuse("$(function_name(traced.f)) $reason, so it is not one fixed program. Do that outside, and pass in the outcome.")
    (; leaves), arguments = arguments, arguments.tree
    builder, types = Builder(), reverse(IR.input_types(program))
    given = new_inputs(builder, IRType[nested_type(child, types) for child in arguments.children if !isempty(leaf_trees(child)) || child.kind === :tuple])
    inputs = [foldl(Transforms.arrays_in!, given; init=Traced[]); new_inputs(builder, reverse(types))]
    output_type = nested_type(result, reverse(IR.output_types(program)))
    traced.program = Passes.finish(Transforms.nest!(builder, output_type, Passes.outputs_of(builder, program, inputs)))
    # A value of an enclosing trace that the function closes over stays traced.
    traced.constants = operands[length(leaves)+1:end]
    traced.arguments, traced.result, traced.has_special_case = arguments, result, tape.ties.special_cases > 0
    traced.snapshot, traced.generation = replay.calls_python ? nothing : replay.snapshot, CPU.generation()
    return traced
end

function refresh!(traced::TracedFunction)
    snapshot = traced.snapshot
    snapshot === nothing && (replay = REPLAY[]) !== nothing && (replay.calls_python = true)
    return snapshot !== nothing && traced.generation == CPU.generation() && is_unchanged(snapshot) ? traced : retrace!(traced)
end

(traced::TracedFunction)(args...) = untraced(call_program, traced, Any[args...])

function call_program(traced::TracedFunction, args::Vector{Any})
    refresh!(traced)
    leaves, arguments = flatten_all(args)
    same_layout(arguments, traced.arguments) || throw(ArgumentError("The arguments are not nested like those that the program was traced for."))
    inputs = nodes_of(leaves)
    traced.has_special_case && current_tape() !== nothing && return call_value(Any[traced.f, assemble_all(arguments, leaf_values(arguments, inputs))...])
    outputs = try
        dense_outputs(traced.program, [inputs; traced.constants])
    catch
        note_thrown()
        rethrow()
    end
    return assemble(traced.result, leaf_values(traced.result, outputs))
end

Base.show(io::IO, traced::TracedFunction) = show(io, refresh!(traced).program)

function Base.show(io::IO, statement::Statement)
    name = statement.op === :custom_vjp ? "call of a function with a rule" : statement.op
    print(io, name, ": ", statement.type, statement.source === NO_SOURCE ? "" : "  # $(statement.source)")
end
