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

"A step that calls `run(bases, scratch)`: control flow, a region, or a kernel that is neither a loop nor a routine."
struct Control
    run::Function
    reads::Vector{View}
    writes::Vector{View}
end

const Step = Union{Loop,Routine,Control,ScalarBlock}

"The value of a statement: an array, a vector of values for a tuple, or `nothing` for a zero."
const Value = Union{View,Scalars,Vector{Any},Nothing}

mutable struct Lowering
    const program::Program
    const last_use::Ints
    const values::Vector{Value}
    const steps::Vector{Step}
    const constants::Vector{UInt64}
    const code::ScalarCode
    "How many threads the plan may use."
    const threads::Int
    position::Int
end

function Lowering(program::Program, threads::Int)
    count = length(program.statements)
    code = ScalarCode(count)
    return Lowering(program, last_uses(program), Vector{Value}(nothing, count), Step[only(code.blocks)], UInt64[], code, threads, 0)
end

current(lowering::Lowering) = lowering.program.statements[lowering.position]

"How each primitive is lowered: `(lowering, result type, operands..., params...) -> Value`."
const LOWERINGS = Dict{Symbol,Function}()

"Lower a program whose input arrays have the given `strides`."
function lower(program::Program, strides::Vector{Ints}, threads::Int)
    program, regions = find_regions(with_recomputation(program), threads)
    lowering = Lowering(program, threads)
    inputs_seen = 0
    input_value(type::TupleType) = Any[input_value(element) for element in type.elements]
    function input_value(type::ArrayType)
        inputs_seen += 1
        return View(Buffer(; base=CONSTANTS + inputs_seen), type.dtype, 0, type.shape, strides[inputs_seen])
    end
    while (lowering.position += 1) <= length(program.statements)
        check_interrupt()
        statement = current(lowering)
        if !isempty(regions) && first(regions).members.start == lowering.position
            lower_region!(lowering, popfirst!(regions))
        else
            bind!(lowering, lowering.position, statement.op === :input ? input_value(statement.type) : lower_statement(lowering, statement))
        end
    end
    deliver!(lowering, in_memory(lowering, program.output), CONSTANTS + length(strides))
    close_blocks!(lowering)
    return lowering
end

function lower_statement(lowering::Lowering, statement::Statement)::Value
    (; op, args, params, type), values = statement, lowering.values
    op === :tuple && return Any[id == ZERO ? nothing : values[id] for id in args]
    op === :getindex && return (values[args[1]]::Vector{Any})[params[1]::Int+1]
    (op === :stop_gradient || op === :barrier) && return values[args[1]]
    scalars = lower_to_scalars(lowering, statement)
    scalars === nothing || return scalars
    operands = Any[in_memory(lowering, id) for id in args]
    haskey(LOWERINGS, op) && return LOWERINGS[op](lowering, type, operands..., params...)
    return elementwise!(lowering, op, (type::ArrayType).dtype, type.shape, Vector{View}(operands))
end

"The value of a statement with all its arrays as views."
in_memory(lowering::Lowering, id::Int) = id == ZERO ? nothing : in_memory(lowering, lowering.values[id])
in_memory(lowering::Lowering, values::Vector{Any}) = Any[in_memory(lowering, value) for value in values]
in_memory(::Lowering, value::Union{View,Nothing}) = value

function bind!(lowering::Lowering, id::Int, value::Value)
    lowering.values[id] = value
    each_view(view -> push!(view.buffer.holders, id), value)
end

each_view(f, view::View) = (f(view); nothing)
each_view(f, values::Vector{Any}) = foreach(value -> each_view(f, value), values)
each_view(f, ::Union{Nothing,Scalars}) = nothing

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
    GC.@preserve constants @noinline store!(Address(pointer(constants, slot)), value)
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
