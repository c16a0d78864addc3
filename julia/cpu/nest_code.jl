# The code of a nest as one Julia function over pointers. Its sizes and most of its literals are read from
# memory, so that one function serves a model at every size.
#
# Python checks the user's indices with `check` instructions. An index that cannot be shown to lie inside its
# array is clamped all the same, so that no file can take the executor outside one.

"What a nest's function shares with its caller."
@kwdef mutable struct Machine
    const calls::Vector{InnerPlan} = InnerPlan[]
    const tables::Vector{Vector{Address}} = Vector{Address}[]
    "The checks, by their numbers in the function."
    const checks::Instructions = Instruction[]
    "The literals and sizes, and then the frame: the values that a pause keeps."
    const words::Vector{UInt64} = UInt64[]
    scratch::Address = C_NULL
    stack::Address = C_NULL
    capacity::Int = 0
    top::Int = 0
    "`steps` pauses when the top of the stack is above the one, or not above the other."
    ceiling::Int = typemax(Int)
    floor::Int = -1
    is_resuming::Bool = false
end

@noinline function fail(machine::Machine, check::Int, step::Int)
    (; param, source) = machine.checks[check]
    throw(ProgramError(:guard, "a compiled loop stops at step $step, for check $param", source))
end

@noinline outside_array() = throw(ProgramError(:malformed, "a nest reaches outside an array", NO_SOURCE))
@noinline poll() = check_interrupt()

@noinline function grow_stack!(machine::Machine, slots::Int)
    0 <= slots < typemax(Int) ÷ 32 || outside_array()
    capacity = slots + slots ÷ 2 + (1 << 16)
    stack = Address(Libc.realloc(machine.stack, 8 * (capacity + 2)))
    stack == C_NULL && throw(OutOfMemoryError())
    machine.stack, machine.capacity = stack, capacity
    prefer_huge_pages(stack, 8 * capacity)
    return nothing
end

@noinline run_call(machine::Machine, call::Int) = run_steps(machine.calls[call].plan, machine.tables[call], machine.scratch)

"Throw unless `count` elements, from `first` on and `stride` apart, are among `size`."
@inline function check_span(first::Int, stride::Int, count::Int, size::Int)
    count <= 0 || (0 <= first < size && 0 <= first + widemul(stride, count - 1) < size) || outside_array()
    return nothing
end

"Outside a vector loop, a long function is called and not copied, which is as fast and compiles sooner."
@noinline called(f::F, args::Vararg{Number,N}) where {F,N} = f(args...)

@inline clamped(index::Int, last::Int) = min(index % UInt, last % UInt) % Int
@inline peek(::Type{T}, at::Address) where {T} = Core.Intrinsics.pointerref(Core.bitcast(Ptr{T}, at), 1, 1)
@inline peek(::Type{Bool}, at::Address) = load(Bool, at)
@inline poke(at::Address, value::T) where {T} = (Core.Intrinsics.pointerset(Core.bitcast(Ptr{T}, at), value, 1, 1); nothing)

const Bounds = Tuple{Int128,Int128}
const UNBOUNDED = Bounds((typemin(Int), typemax(Int)))

@kwdef mutable struct Generator
    const code::Code
    const machine::Machine = Machine()
    const defined::Dict{Int,Instruction} = definitions(code)
    "Whether each array is a number in a register."
    const is_variable::Vector{Bool}
    "What comes first in the function: reading the words."
    const preamble::Expr = Expr(:block)
    "For each integer, its range; and for a position on the stack, how many slots from there on are reserved."
    const bounds::Dict{Int,Bounds} = Dict{Int,Bounds}()
    const room::Dict{Int,Int} = Dict{Int,Int}()
    const calls::Vector{Call} = Call[]
    "The counter of `steps`, inside it."
    step::Any = -1
    "Inside a vector loop: that, the values that it defines, and the checks that go before it."
    loop::Union{Nothing,Instruction} = nothing
    const varying::Set{Int} = Set{Int}()
    const spans::Vector{Expr} = Expr[]
    has_strides::Bool = false
end

array_name(array::Int) = array == STACK ? :stack : Symbol(:array, array)
word_address(index::Int) = :(words + $(8 * (index - 1)))

"An expression for a number. Small ones are worth knowing when the function is compiled."
function number!(g::Generator, @nospecialize(number::Real))
    (!isfinite(number) || (abs(Float64(number)) <= 8 && isinteger(2 * number))) && return number
    words = push!(g.machine.words, 0)
    GC.@preserve words store!(Address(pointer(words, length(words))), number)
    name = Symbol(:word, length(words))
    push!(g.preamble.args, :($name = peek($(typeof(number)), $(word_address(length(words))))))
    return name
end

function bounds_of(g::Generator, (; op, args, param)::Instruction)::Bounds
    op === :literal && return (param::Int, param::Int)
    length(args) == 2 && g.code.dtypes[args[1]] === Int64 || return UNBOUNDED
    (a, b), (c, d) = get(g.bounds, args[1], UNBOUNDED), get(g.bounds, args[2], UNBOUNDED)
    low, high = op === :add ? (a + c, b + d) : op === :subtract ? (a - d, b - c) :
                op === :multiply ? (min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)) :
                op === :minimum ? (min(a, c), min(b, d)) : op === :maximum ? (max(a, c), max(b, d)) :
                op === :remainder && c > 0 ? (Int128(0), d - 1) : UNBOUNDED
    return UNBOUNDED[1] <= low && high <= UNBOUNDED[2] ? (low, high) : UNBOUNDED
end

literal_at(g::Generator, value::Int) = g.defined[value].op === :literal ? g.defined[value].param : nothing

"In a vector loop, expressions for an index in its first round and for its stride; or `nothing` if it has none."
function affine(g::Generator, value::Int)::Union{Nothing,Tuple{Any,Any}}
    value == (g.loop::Instruction).result && return (0, 1)
    value in g.varying || return (value_name(value), 0)
    (; op, args) = g.defined[value]
    op === :add || op === :subtract || op === :multiply || return nothing
    x, y = affine(g, args[1]), affine(g, args[2])
    (x === nothing || y === nothing) && return nothing
    f = op === :add ? :+ : op === :subtract ? :- : :*
    op === :multiply || return (:($f($(x[1]), $(y[1]))), x[2] isa Int && y[2] isa Int ? (op === :add ? x[2] + y[2] : x[2] - y[2]) : :($f($(x[2]), $(y[2]))))
    x[2] === 0 || y[2] === 0 || return nothing
    return (:($(x[1]) * $(y[1])), x[2] === 0 ? :($(x[1]) * $(y[2])) : :($(x[2]) * $(y[1])))
end

function address!(g::Generator, array::Int, index::Ints, dtype::DataType)
    name, is_stack = array_name(array), array == STACK
    size, width = is_stack ? (0, 8) : (prod(array_type(g.code, array).shape), item_size(dtype))
    is_stack || size > 0 || return :(outside_array())
    isempty(index) && return name
    value, position = index[1], value_name(index[1])
    low, high = get(g.bounds, value, UNBOUNDED)
    is_inside = is_stack ? get(g.room, value, 0) >= slot_count(dtype) : low >= 0 && high < size
    span = g.loop === nothing ? nothing : affine(g, value)
    g.has_strides |= span === nothing || !(span[2] isa Int)
    if !is_inside && span !== nothing
        count = value_name((g.loop::Instruction).args[1])
        push!(g.spans, :(check_span($(span[1]), $(span[2]), $count, $(is_stack ? :capacity : number!(g, size)))))
    elseif !is_inside
        position = :(clamped($position, $(is_stack ? :capacity : number!(g, size - 1))))
    end
    return :($name + $position * $width)
end

function is_vectorised(g::Generator, instruction::Instruction)
    (; op, args) = instruction
    haskey(PRIMITIVES, op) && is_elementwise(op) || return op !== :check && op !== :call && isempty(instruction.blocks)
    return traits(op).simd === :all || (traits(op).simd === :real && !(g.code.dtypes[args[1]] <: Complex))
end

function elementwise_expression(g::Generator, (; op, result, args)::Instruction)
    dtypes = g.code.dtypes[args]
    f, operands = scalar_function(op, g.code.dtypes[result], dtypes), Any[value_name(arg) for arg in args]
    f isa WithinReach && dtypes[1] <: Integer && (f = f.far)
    if (op === :remainder || op === :floor_divide) && literal_at(g, args[2]) isa Integer
        operands[2] = literal_at(g, args[2])
    end
    is_long = traits(op).simd === nothing ? !(dtypes[1] <: Integer) : f in COMPUTE_BOUND && g.loop === nothing
    return is_long ? :(called($f, $(operands...))) : :($f($(operands...)))
end

function block_expression(g::Generator, block::Instructions)::Expr
    expressions, outer = Any[], Pair{Int,Bounds}[]
    for instruction in block
        push!(expressions, instruction_expression(g, instruction))
        instruction.op === :check && narrow!(g, outer, instruction.args[1])
    end
    foreach(((value, bounds),) -> g.bounds[value] = bounds, Iterators.reverse(outer))
    return Expr(:block, expressions...)
end

"Narrow the ranges of integers by a `condition` that holds from here on, and note what they were."
function narrow!(g::Generator, outer::Vector{Pair{Int,Bounds}}, condition::Int)::Nothing
    (; op, args) = g.defined[condition]
    op === :bitwise_and && foreach(arg -> narrow!(g, outer, arg), args)
    (op === :less || op === :less_equal) && g.code.dtypes[args[1]] === Int64 || return
    (a, b), (c, d), gap = get(g.bounds, args[1], UNBOUNDED), get(g.bounds, args[2], UNBOUNDED), op === :less
    push!(outer, args[1] => (a, b), args[2] => (c, d))
    g.bounds[args[1]], g.bounds[args[2]] = (a, min(b, d - gap)), (max(c, a + gap), d)
    return
end

function instruction_expression(g::Generator, instruction::Instruction)
    (; op, result, args, array, param, blocks) = instruction
    name, operand = value_name(result), isempty(args) ? nothing : value_name(args[1])
    dtype = result != 0 ? g.code.dtypes[result] : isempty(args) ? Nothing : g.code.dtypes[args[1]]
    is_variable = array != 0 && g.is_variable[array]
    if result != 0 && dtype === Int64
        g.bounds[result] = is_loop(instruction) ? (0, max(get(g.bounds, args[1], UNBOUNDED)[2] - 1, 0)) : bounds_of(g, instruction)
        offset = op === :add && haskey(g.room, args[1]) ? literal_at(g, args[2]) : nothing
        offset isa Int && offset >= 0 && (g.room[result] = g.room[args[1]] - offset)
    end
    op === :literal && return :($name = $(number!(g, param)))
    op === :stop_gradient && return :($name = $operand)
    op === :load && return :($name = $(is_variable ? array_name(array) : :(peek($dtype, $(address!(g, array, args, dtype))))))
    if is_write(instruction)
        at = is_variable ? array_name(array) : address!(g, array, args[2:end], dtype)
        value = op === :store ? operand : :($(PRIMITIVES[:add].scalar)($(is_variable ? at : :(peek($dtype, $at))), $operand))
        return is_variable ? :($at = $value) : :(poke($at, $value))
    end
    op === :if && return Expr(:if, operand, block_expression(g, blocks[1]), block_expression(g, blocks[2]))
    op === :check && return :($operand || fail(machine, $(length(push!(g.machine.checks, instruction))), $(g.step)))
    op === :call && return :(run_call(machine, $(length(push!(g.calls, param)))))
    is_loop(instruction) && return loop_expression(g, instruction)
    op === :reserve || op === :release || return :($name = $(elementwise_expression(g, instruction)))
    g.room[result] = something(literal_at(g, args[1]), 0)
    op === :release && return :($operand % UInt <= top % UInt || outside_array(); $name = top = top - $operand)
    return quote
        $name = top
        $operand % UInt <= (capacity - top) % UInt || begin
            grow_stack!(machine, $operand < 0 ? -1 : top + $operand)
            stack, capacity = machine.stack, machine.capacity
        end
        top += $operand
    end
end

"A loop of no more rounds than this is neither vectorised nor interrupted."
const SHORT_LOOP = 8

function loop_expression(g::Generator, loop::Instruction, pause=nothing)
    counter, count, block = value_name(loop.result), value_name(loop.args[1]), loop.blocks[1]
    is_short = get(g.bounds, loop.args[1], UNBOUNDED)[2] <= SHORT_LOOP
    if loop.op === :each && !is_short && all(i -> isempty(i.blocks), block)
        g.loop, g.has_strides = loop, false
        union!(empty!(g.varying), Int[i.result for i in block])
        body = block_expression(g, block)
        spans, g.loop = splice!(g.spans, eachindex(g.spans)), nothing
        dtypes = DataType[g.code.dtypes[i.result] for i in block if i.result != 0]
        is_plain = !g.has_strides && all(i -> is_vectorised(g, i), block) && !any(dtype -> dtype <: Complex, dtypes)
        inner = vector_loop(Expr(:block, :($counter = i - 1), body), !is_plain ? nothing : Float64 in dtypes ? Float64 : Float32)
        any(i -> i.op === :check, block) && pop!(inner.args[2].args)  # a loop that may stop has no such hints
        return Expr(:block, spans..., :(count = $count), inner)
    end
    holds_loops = any(is_loop, flattened(block))
    return quote
        $(pause === nothing ? :($counter = 0) : nothing)
        while true
            $pause
            $counter < $count || break
            $(is_short ? nothing : holds_loops ? :(check_interrupt()) : :($counter & 1023 == 1023 && poll()))
            $(block_expression(g, block))
            $counter += 1
            $(loop.array == 0 ? nothing : g.is_variable[loop.array] ? :($(array_name(loop.array)) && break) : :(outside_array()))
        end
    end
end

"The whole body. Its `steps` may pause between two rounds, and the function then returns `true`."
function body_expression(g::Generator)
    (; code, machine), split = g, findfirst(i -> i.op === :steps, g.code.body)
    split === nothing && return block_expression(g, code.body)
    before, steps, after = code.body[1:split-1], code.body[split], code.body[split+1:end]
    start, g.step, can_pause = block_expression(g, before), value_name(steps.result), uses_stack(steps.blocks[1])
    g.bounds[steps.result] = (0, max(get(g.bounds, steps.args[1], UNBOUNDED)[2] - 1, 0))
    used = Set{Int}(arg for i in flattened(code.body[split:end]) for arg in i.args)
    literals = block_expression(g, filter(i -> i.op === :literal, before))
    kept = Pair{Symbol,DataType}[value_name(i.result) => code.dtypes[i.result] for i in before if i.result in used && i.op !== :literal]
    append!(kept, array_name(a) => array_type(code, a).dtype for a in findall(g.is_variable))
    push!(kept, g.step => Int64)
    frame = length(machine.words) .+ 2 .* eachindex(kept) .- 1
    append!(machine.words, zeros(UInt64, 2 * length(kept)))
    save = Expr(:block, Any[:(poke($(word_address(at)), $name)) for (at, (name, _)) in zip(frame, kept)]...)
    restore = Expr(:block, Any[:($name = peek($dtype, $(word_address(at)))) for (at, (name, dtype)) in zip(frame, kept)]...)
    pause = :(((top > ceiling) | (top <= bottom)) && ($save; machine.top = top; return true))
    loop = loop_expression(g, steps, can_pause ? pause : nothing)
    g.step = -1
    can_pause || return Expr(:block, start, loop, block_expression(g, after))
    start = :(machine.is_resuming ? ($literals; $restore) : ($start; $(value_name(steps.result)) = 0))
    return Expr(:block, start, loop, block_expression(g, after))
end

"By body, and by the dtypes of the values, since expressions take `1` and `1.0` for equal."
const NEST_FUNCTIONS = Dict{Tuple{Expr,Vector{DataType}},Function}()

"A function of a table of the arrays' addresses, the words and the machine, with the generator that wrote it."
function nest_function(code::Code)
    is_variable = Bool[is_local(code, a) && isempty(array_type(code, a).shape) for a in 1:array_count(code)]
    foreach(i -> i.param isa Call && (is_variable[i.param.arrays] .= false), flattened(code.body))
    g = Generator(; code, is_variable)
    body = body_expression(g)
    arrays = Any[
        :($(array_name(a)) = $(is_variable[a] ? zero(array_type(code, a).dtype) : :(peek(Address, table + $(8 * (a - 1))))))
        for a in eachindex(is_variable)
    ]
    whole = Base.remove_linenums!(quote
        stack, capacity, top, ceiling, bottom = machine.stack, machine.capacity, machine.top, machine.ceiling, machine.floor
        $(arrays...)
        $(g.preamble)
        $body
        machine.top = top
        return false
    end)
    definition() = evaluate_for_kernel(:(function $(gensym(:nest))(table::Address, words::Address, machine::Machine) $whole end))
    return get!(definition, NEST_FUNCTIONS, (whole, code.dtypes)), g
end
