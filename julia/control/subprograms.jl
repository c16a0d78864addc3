# Tools for the programs that control flow holds. Each takes arrays and ends in a `tuple` of arrays.

const Mask = Vector{Bool}

types_of(values::Vector{Traced}) = IRType[value.type for value in values]
output_types(program::Program) = (program.output_type::TupleType).elements
output_ids(program::Program) = program.statements[program.output].args
input_ids(program::Program) = findall(statement -> statement.op === :input, program.statements)
elements_of(t::Traced) = Traced[getindex(t, i - 1) for i in eachindex(element_types(t))]

function check_subprogram(program::Program, operands::Vector{IRType})
    check_inputs(program, operands)
    is_flat = program.output != ZERO && program.statements[program.output].op === :tuple &&
              all(type -> type isa ArrayType, [operands; output_types(program)])
    @expect is_flat "the program of a control statement must take arrays and return a tuple of them"
end

"The program that returns `f(builder, inputs)`, a vector of values. It is charged to `source`."
function subprogram(@nospecialize(f), types::Vector{IRType}, source::Source)
    builder = Builder()
    builder.source = source
    inputs = Traced[input(builder, type) for type in types]
    return finish(make_tuple(builder, map(instantiate, f(builder, inputs)::Vector{Traced})))
end

outputs_of(builder::Builder, program::Program, inputs::Vector{Traced}) =
    elements_of(inline!(builder, program, inputs))

"Whether `test` holds for a statement of `program`, or of a program inside it."
function contains_statement(@nospecialize(test), program::Program)
    return any(program.statements) do statement
        test(statement)::Bool || any(p -> p isa Program && contains_statement(test, p), statement.params)
    end
end

"""
Which statements of an optimised `program` depend on the `marked` inputs; with `through_floats`,
by way of floats alone.
"""
function dependent_statements(program::Program, marked::Mask, through_floats::Bool)
    dependent = fill(false, length(program.statements))
    for (position, statement) in enumerate(program.statements)
        # `optimise` puts the inputs first.
        depends = statement.op === :input ? marked[position] : any(id -> id != ZERO && dependent[id], statement.args)
        dependent[position] = depends && (!through_floats || holds_floats(statement.type))
    end
    return dependent
end

function dependent_outputs(program::Program, marked::Mask, through_floats::Bool)
    program = optimise(program)
    dependent = dependent_statements(program, marked, through_floats)
    return Bool[id != ZERO && dependent[id] for id in output_ids(program)]
end

"The `marked` inputs of a loop's body, and those of its `carries` that come to depend on them."
function spread_over_steps(body::Program, carries::Int, marked::Mask, through_floats::Bool)
    reached = dependent_outputs(body, marked, through_floats)
    spread = Bool[marked[i] || (i <= carries && reached[i]) for i in eachindex(marked)]
    return spread == marked ? marked : spread_over_steps(body, carries, spread, through_floats)
end

"The gradient of a tuple whose elements at `positions` have the gradients `values`."
function tangent_at(positions::Ints, values::Vector{Traced})
    tangent = TupleTangent()
    for (position, value) in zip(positions, values)
        value.id == ZERO || (tangent.parts[position-1] = value)
    end
    return tangent
end

"The positions, from 1, of the parts of `dy` that are not zero."
seeded_positions(dy::TupleTangent) = sort!(Int[index + 1 for index in keys(dy.parts)])

parts_at(builder::Builder, dy::TupleTangent, positions::Ints, types::Vector{IRType}) =
    Traced[from_tangent(builder, part(dy, i - 1), types[i]) for i in positions]

"The gradients of `program` for its `wanted` inputs, from the `cotangents` of its `seeded` outputs."
function wanted_gradients!(
    builder::Builder, program::Program, wanted::Mask, seeded::Ints, cotangents::Vector{Traced},
    inputs::Vector{Traced},
)
    tangents = gradients!(builder, program, wanted, tangent_at(seeded, cotangents), inputs)
    return Traced[from_tangent(builder, tangents[i], inputs[i].type) for i in findall(wanted)]
end

"A tangent for each of `count` operands: `values` at `positions`, and zero elsewhere."
function spread_tangents(count::Int, positions::Ints, values::Vector{Traced})
    tangents = Tangent[ZeroTangent() for _ in 1:count]
    tangents[positions] = Tangent[to_tangent(value) for value in values]
    return tangents
end

"A smaller control statement: which `operands` it still takes, and which `outputs` it still gives."
struct Narrowed
    operands::Mask
    outputs::Mask
    params::Vector{Any}
end

"`program` with only the outputs that are `kept`, and the work that they need."
function with_outputs(program::Program, kept::Mask)
    whole = subprogram((builder, inputs) -> outputs_of(builder, program, inputs)[kept], input_types(program), NO_SOURCE)
    return prune(whole)
end

read_inputs(program::Program) = Bool[use > 0 for use in last_uses(program)[input_ids(program)]]

"`program` with only the inputs that are `kept`, in that order. It must not read the others."
with_inputs(program::Program, kept::Mask) = with_inputs(program, findall(kept))
function with_inputs(program::Program, kept::Ints)
    types = input_types(program)
    return subprogram(types[kept], NO_SOURCE) do builder, inputs
        given = Traced[symbolic_zero(builder, type) for type in types]
        given[kept] = inputs
        outputs_of(builder, program, given)
    end
end

"`body` with its `needed` outputs and the carries that they need in turn, and which outputs those are."
function with_needed_carries(body::Program, carries::Int, needed::Mask)
    narrow = with_outputs(body, needed)
    reads = read_inputs(narrow)
    more = Bool[needed[i] || (i <= carries && reads[i]) for i in eachindex(needed)]
    return more == needed ? (narrow, needed) : with_needed_carries(body, carries, more)
end

"How the transforms and passes treat a primitive that holds programs."
struct ControlRules
    "`(builder, args, params, wanted, dy) -> a Tangent for each operand`"
    gradients::Function
    "`(builder, batching) -> Traced`"
    batch::Function
    "`(builder, args, params) -> Traced`: what it becomes once nothing will differentiate it"
    settle::Function
    "`(params, used outputs) -> Narrowed`, or `nothing` if it does not outlast `settle`"
    narrow::Union{Nothing,Function}
end

const CONTROL_RULES = Dict{Symbol,ControlRules}()

is_control(statement::Statement) = haskey(CONTROL_RULES, statement.op)

function declare_control(name::Symbol, infer::Function, param_types::Type...; gradients, batch, settle=nothing, narrow=nothing)
    declare(name, emit, infer, VARIADIC, param_types...)
    CONTROL_RULES[name] = ControlRules(gradients, batch, something(settle, SettleInside(name)), narrow)
end
