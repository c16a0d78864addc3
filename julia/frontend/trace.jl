"What [`trace`](@ref) returns. Its `program` takes the arguments and then the `constants`."
struct TracedFunction
    program::Program
    constants::Vector{Any}
    arguments::Tree
    result::Tree
end

"The `leaves` of `tree`, taken from the end, as nested tuples."
nested_type(tree::Tree, leaves::Vector{IRType})::IRType =
    is_leaf(tree) ? pop!(leaves) : TupleType(IRType[nested_type(child, leaves) for child in tree.children if child.kind !== :static])

nested_value(builder::Builder, tree::Tree, leaves::Vector{Traced})::Traced = is_leaf(tree) ? pop!(leaves) :
    IR.make_tuple(builder, Traced[nested_value(builder, child, leaves) for child in tree.children if child.kind !== :static])

"""
    trace(f, args...) -> program

The program of `f` at `args`, in the IR that Python's `pyjdiff.trace` gives. Printing it shows each
statement with its line. Calling it runs it on other arguments of the same types and sizes; it keeps
the constants that `f` read, and throws if a branch would go the other way.

```julia
program = trace(x -> sum(sin.(x)), rand(3))
program(ones(3))
```
"""
@nospecializeinfer function trace(@nospecialize(f), @nospecialize(args...))
    (; program, constants, arguments, result) = trace_program(f, args)
    builder, types = Builder(), reverse(IR.input_types(program))
    given = new_inputs(builder, IRType[nested_type(child, types) for child in arguments.children if child.kind !== :static])
    inputs = [foldl(arrays_in!, given; init=Traced[]); new_inputs(builder, reverse(types))]
    outputs = reverse(IR.outputs_of(builder, program, inputs))
    return TracedFunction(IR.finish(nested_value(builder, result, outputs)), constants, arguments, result)
end

@nospecializeinfer function (traced::TracedFunction)(@nospecialize(args...))
    leaves, arguments = flatten(args)
    same_layout(arguments, traced.arguments) || throw(ArgumentError("The arguments are not nested like those that the program was traced for."))
    return results_in(traced.result, dense_outputs(traced.program, Node[node_of(x) for x in [leaves; traced.constants]]))
end

Base.show(io::IO, traced::TracedFunction) = show(io, traced.program)

function Base.show(io::IO, statement::Statement)
    name = statement.op === :custom_vjp ? "call of a function with a rule" : statement.op
    print(io, name, ": ", statement.type, statement.source === NO_SOURCE ? "" : "  # $(statement.source)")
end
