# From pure statements to steps over memory. Rearrangements become views and cost nothing;
# updates become writes in place whenever nothing else needs the old contents.

"""
`output[i] = op(inputs[1][i], ...)` for every index `i` of a loop. With a `combine` other than
`:set` (`:add`, `:maximum`, `:minimum`), the value is merged into what `output` holds, and an
`output` that repeats elements is a reduction.
"""
struct Assignment
    op::Symbol
    inputs::Vector{View}
    output::View
    combine::Symbol
end

"Assignments that run together over one index space."
struct Loop
    shape::Ints
    assignments::Vector{Assignment}
end

"A step that runs other plans, by `run(bases, scratch)`."
struct Control
    run::Function
    reads::Vector{View}
    writes::Vector{View}
end

const Step = Union{Loop,Routine,Control}

"The value of a statement: a `View`, a vector of values for a tuple, or `nothing` for a zero."
const Value = Union{View,Vector{Any},Nothing}

mutable struct Lowering
    const program::Program
    const last_use::Ints
    const values::Vector{Value}
    const steps::Vector{Step}
    const constants::Vector{UInt64}
    position::Int
end

Lowering(program::Program) = Lowering(
    program, last_uses(program), Vector{Value}(nothing, length(program.statements)), Step[], UInt64[], 0)

current(lowering::Lowering) = lowering.program.statements[lowering.position]

"How each primitive is lowered: `(lowering, result type, operands..., params...) -> Value`."
const LOWERINGS = Dict{Symbol,Function}()

"Lower a program whose input arrays have the given `strides`."
function lower(program::Program, strides::Vector{Ints})
    lowering = Lowering(program)
    inputs_seen = 0
    input_value(type::TupleType) = Any[input_value(element) for element in type.elements]
    function input_value(type::ArrayType)
        inputs_seen += 1
        return View(Buffer(; base=CONSTANTS + inputs_seen), type.dtype, 0, type.shape, strides[inputs_seen])
    end
    for (position, statement) in enumerate(program.statements)
        check_interrupt()
        lowering.position = position
        value = statement.op === :input ? input_value(statement.type) : lower_statement(lowering, statement)
        bind!(lowering, position, value)
    end
    output = program.output == ZERO ? nothing : lowering.values[program.output]
    deliver!(lowering, output, CONSTANTS + length(strides))
    return lowering
end

function lower_statement(lowering::Lowering, statement::Statement)::Value
    operands = Any[id == ZERO ? nothing : lowering.values[id] for id in statement.args]
    statement.op === :tuple && return operands
    if is_elementwise(statement.op)
        type = statement.type::ArrayType
        result = new_array(type.dtype, type.shape)
        assign!(lowering, statement.op, View[broadcast_view(x, type.shape) for x::View in operands], result)
        return result
    end
    return LOWERINGS[statement.op](lowering, statement.type, operands..., statement.params...)
end

function bind!(lowering::Lowering, id::Int, value::Value)
    lowering.values[id] = value
    each_view(view -> push!(view.buffer.holders, id), value)
end

each_view(f, view::View) = (f(view); nothing)
each_view(f, values::Vector{Any}) = foreach(value -> each_view(f, value), values)
each_view(f, ::Nothing) = nothing

"Put the output's arrays into the caller's memory, at the bases after `base`."
function deliver!(lowering::Lowering, output::Value, base::Int)
    each_view(output) do view
        whole = view.buffer.base == ARENA && is_dense(view) &&
                view.buffer.bytes == element_count(view) * item_size(view.dtype)
        (whole ? view : copy_of(lowering, view)).buffer.base = (base += 1)
    end
end

function assign!(lowering::Lowering, op::Symbol, inputs::Vector{View}, output::View, combine::Symbol=:set)
    0 in output.shape && return
    output = squeeze_view(output)
    output.buffer.accumulated |= combine !== :set
    assignment = Assignment(op, map!(squeeze_view, inputs, inputs), output, combine)
    push!(lowering.steps, Loop(output.shape, [assignment]))
    return
end

function call!(lowering::Lowering, func::Function, dtype::DataType, inputs::Vector{View}, output)
    push!(lowering.steps, Routine(func, dtype, inputs, output, current(lowering).source))
    return output
end

function constant(lowering::Lowering, @nospecialize(value::Number))
    constants = lowering.constants
    slot = length(constants) + 1
    foreach(_ -> push!(constants, 0), 1:cld(sizeof(value), 8))
    GC.@preserve constants store!(Address(pointer(constants, slot)), value)
    return View(Buffer(; base=CONSTANTS), typeof(value), 8 * (slot - 1), Int[], Int[])
end

"A new array that holds `value` everywhere when it is first used."
function filled_array(value::View, shape::Ints)
    result = new_array(value.dtype, shape)
    0 in shape || (result.buffer.initial = restride(value, Int[], Int[]))
    return result
end

function copy_of(lowering::Lowering, view::View)
    result = new_array(view.dtype, view.shape)
    assign!(lowering, :copy, [view], result)
    return result
end

dense(lowering::Lowering, view::View) = is_dense(view) ? view : copy_of(lowering, view)

"""
Memory with the contents of `x`, the current statement's first operand, that may be overwritten.
That is `x` itself if it is cheaper to save the views of it that are still needed than to copy it.
"""
function writable(lowering::Lowering, x::View)
    buffer = x.buffer
    buffer.base == CONSTANTS && return filled_array(x, x.shape)
    buffer.base == ARENA && !repeats_elements(x) || return copy_of(lowering, x)
    needed = unique!(filter!(id -> lowering.last_use[id] > lowering.position, buffer.holders))
    saved_size(id::Int) = (value = lowering.values[id]; value isa View ? element_count(value) : element_count(x))
    sum(saved_size, needed; init=0) < element_count(x) || return copy_of(lowering, x)
    foreach(id -> bind!(lowering, id, copy_of(lowering, lowering.values[id]::View)), needed)
    empty!(buffer.holders)
    return x
end

"`v`, copied if writing to `target` could change it."
apart_from(lowering::Lowering, v::View, target::View) =
    v.buffer === target.buffer ? copy_of(lowering, v) : v
