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

"""
Pairs of an input array and the output that is its next value, by their positions. Such an input is
dense, shares no memory with another, and may be overwritten.
"""
const Carries = Vector{Pair{Int,Int}}

mutable struct Lowering
    const program::Program
    const last_use::Ints
    const values::Vector{Value}
    const steps::Vector{Step}
    const constants::Vector{UInt64}
    const code::ScalarCode
    "How many threads the plan may use."
    const threads::Int
    "By size, buffers whose contents last only from one statement to the next."
    const temporaries::Dict{Int,Buffer}
    "The carries that are updated where they lie."
    const in_place::Carries
    "By the position of a `nest_pullback`, what its forward sweep leaves, if that has been lowered already."
    const recordings::Dict{Int,Any}
    position::Int
end

function Lowering(program::Program, threads::Int)
    count = length(program.statements)
    code = ScalarCode(count)
    values, steps = Vector{Value}(nothing, count), Step[only(code.blocks)]
    return Lowering(program, last_uses(program), values, steps, UInt64[], code, threads, Dict{Int,Buffer}(), Carries(), Dict{Int,Any}(), 0)
end

current(lowering::Lowering) = lowering.program.statements[lowering.position]

"How a primitive that is not elementwise is lowered."
struct LoweringRule
    "`(lowering, result type, operands..., params...) -> Value`"
    lower::Function
    "Whether the result is, as a rule, a view of an operand, and so costs nothing."
    is_view::Bool
    "Whether the result may be written over an operand."
    overwrites::Bool
end

const LOWERINGS = Dict{Symbol,LoweringRule}()

lowers(f::Function, op::Symbol; is_view::Bool=false, overwrites::Bool=false) = (LOWERINGS[op] = LoweringRule(f, is_view, overwrites))

lowers_to_view(op::Symbol) = op === :tuple || op === :stop_gradient || (haskey(LOWERINGS, op) && LOWERINGS[op].is_view)
may_overwrite(op::Symbol) = haskey(LOWERINGS, op) && LOWERINGS[op].overwrites

"Lower a program whose input arrays have the given `strides`."
function lower(program::Program, strides::Vector{Ints}, threads::Int, carries::Carries)
    program = with_flat_indices(isempty(carries) ? program : reads_first(program))
    program, regions = find_regions(program, threads)
    lowering = Lowering(program, threads)
    inputs_seen = 0
    input_value(type::TupleType) = Any[input_value(element) for element in type.elements]
    function input_value(type::ArrayType)
        inputs_seen += 1
        is_carry = any(pair -> pair.first == inputs_seen, carries)
        buffer = Buffer(; base=CONSTANTS + inputs_seen, is_carry, bytes=is_carry ? prod(type.shape) * item_size(type.dtype) : 0)
        return View(buffer, type.dtype, 0, type.shape, strides[inputs_seen])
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
    deliver!(lowering, in_memory(lowering, program.output), CONSTANTS + length(strides), carries)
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
    haskey(LOWERINGS, op) && return LOWERINGS[op].lower(lowering, type, operands..., params...)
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

fills_buffer(view::View) = is_dense(view) && view.buffer.bytes == byte_count(view)

"Put the output's arrays into the caller's memory, at the bases after `base`, unless they are carries in place."
function deliver!(lowering::Lowering, output::Value, base::Int, carries::Carries)
    views = View[]
    each_view(view -> push!(views, view), output)
    for (position, view) in enumerate(views)
        pair = view.buffer.base - CONSTANTS => position
        view.buffer.is_carry && fills_buffer(view) && pair in carries && (push!(lowering.in_place, pair); continue)
        (view.buffer.base == ARENA && fills_buffer(view) ? view : copy_of(lowering, view)).buffer.base = base + position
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

zeros_view(lowering::Lowering, dtype::DataType, shape::Ints) = broadcast_view(constant(lowering, zero(dtype)), shape)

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
Memory with the contents of `x`, an operand of the current statement, that may be overwritten.
That is `x` itself if it is cheaper to save the views of it that are still needed than to copy it.
"""
function writable(lowering::Lowering, x::View)
    buffer = x.buffer
    buffer.base == CONSTANTS && return filled_array(x, x.shape)
    (buffer.base == ARENA || buffer.is_carry) && !repeats_elements(x) || return copy_of(lowering, x)
    needed = unique!(filter!(id -> lowering.last_use[id] > lowering.position, buffer.holders))
    saved_size(id::Int) = (value = lowering.values[id]; value isa View ? element_count(value) : element_count(x))
    sum(saved_size, needed; init=0) < element_count(x) || return copy_of(lowering, x)
    foreach(id -> bind!(lowering, id, copy_of(lowering, lowering.values[id]::View)), needed)
    empty!(buffer.holders)
    buffer.is_overwritten = true
    return x
end

"The same as a whole, dense buffer, for one of the `operands` of a step, which the others must not see change."
function writable(lowering::Lowering, x::View, operands::Vector{View})
    is_own = fills_buffer(x) && count(other -> other.buffer === x.buffer, operands) == 1
    return is_own || x.buffer.base == CONSTANTS ? writable(lowering, x) : copy_of(lowering, x)
end

"`v`, copied if writing to `target` could change it."
apart_from(lowering::Lowering, v::View, target::View) =
    v.buffer === target.buffer ? copy_of(lowering, v) : v
