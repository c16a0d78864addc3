# Code with equal computations shared, invariants taken out of loops, and nothing dead.

"An open block: what it has computed, and whether it is a `:branch`, a `:loop` or a `:vector` loop."
struct Level
    known::Dict{Tuple{Symbol,DataType,Int,Int,Int,Int},Int}
    kind::Symbol
end

Level(kind::Symbol) = Level(Dict{Tuple{Symbol,DataType,Int,Int,Int,Int},Int}(), kind)

is_innermost_each(loop::Union{Nothing,Instruction}) = loop !== nothing && loop.op === :each && all(i -> isempty(i.blocks), loop.blocks[1])

struct Simplifier
    writer::Writer
    levels::Vector{Level}
    "For each old value, the new one."
    renamed::Ints
    "For each new value, the position of its block among the open ones."
    depths::Ints
    literals::Dict{Int,Any}
    "For each array, the latest loads of it that no write has followed."
    fresh::Vector{Instructions}
    "The sums and differences."
    sums::Dict{Int,Instruction}
end

function simplified(code::Code)
    w, fresh = Writer(code.inputs, code.outputs, code.locals), Instructions[Instruction[] for _ in 1:array_count(code)]
    s = Simplifier(w, [Level(:branch)], zeros(Int, length(code.dtypes)), Int[], Dict{Int,Any}(), fresh, Dict{Int,Instruction}())
    simplify_block!(s, code, code.body)
    return without_dead_code(s.writer.code)
end

define!(s::Simplifier, dtype::DataType, depth::Int=length(s.levels)) = (push!(s.depths, depth); new_value!(s.writer, dtype))

bits_of(@nospecialize(number)) =
    number isa Float64 ? reinterpret(Int64, number) : number isa Float32 ? reinterpret(Int64, Float64(number)) : (number % Int64)::Int64

"A value that cannot fail and depends on its operands alone. It goes before every loop in which those do not change."
function pure!(s::Simplifier, op::Symbol, dtype::DataType, args::Ints, array::Int=0, @nospecialize(param=nothing), lowest::Int=1)
    key = (op, dtype, op === :literal ? bits_of(param) : array, get(args, 1, 0), get(args, 2, 0), get(args, 3, 0))
    for depth in lowest:length(s.levels)
        haskey(s.levels[depth].known, key) && return s.levels[depth].known[key]
    end
    depth = foldl((deepest, arg) -> max(deepest, s.depths[arg]), args; init=lowest)
    while op !== :literal && depth < length(s.levels) && s.levels[depth+1].kind === :branch
        depth += 1
    end
    result = s.levels[depth].known[key] = define!(s, dtype, depth)
    push!(s.writer.blocks[depth], Instruction(op, result, args, array, param, NO_BLOCKS, s.writer.source))
    op === :literal && (s.literals[result] = param)
    (op === :add || op === :subtract) && (s.sums[result] = last(s.writer.blocks[depth]))
    return result
end

constant!(s::Simplifier, @nospecialize(number)) = pure!(s, :literal, typeof(number), Int[], 0, number)

"Powers up to this one are products."
const MAX_EXPANDED_POWER = 12

function whole_power!(s::Simplifier, x::Int, dtype::DataType, n::Int)::Int
    n == 0 && return constant!(s, one(dtype))
    n < 0 && return whole_power!(s, pure!(s, :divide, dtype, [constant!(s, one(dtype)), x]), dtype, -n)
    n == 1 && return x
    half = whole_power!(s, x, dtype, n ÷ 2)
    square = pure!(s, :multiply, dtype, [half, half])
    return iseven(n) ? square : pure!(s, :multiply, dtype, [square, x])
end

function elementwise!(s::Simplifier, op::Symbol, dtype::DataType, args::Ints)
    length(args) == 2 || return pure!(s, op, dtype, args)
    a, b = get(s.literals, args[1], nothing), get(s.literals, args[2], nothing)
    if dtype === Int64 && (op === :add || op === :subtract || op === :multiply)
        a isa Int && b isa Int && return constant!(s, op === :add ? a + b : op === :subtract ? a - b : a * b)
        neutral = Int(op === :multiply)
        b === neutral && return args[1]
        a === neutral && op !== :subtract && return args[2]
    elseif op === :power && b isa Union{Float64,Float32,Int} && isinteger(b) && abs(b) <= MAX_EXPANDED_POWER && (b >= 0 || !(b isa Int))
        return whole_power!(s, args[1], dtype, Int(b))
    end
    return pure!(s, op, dtype, args)
end

"If storing `value` adds to what was loaded from that place in this block, what it adds; or else 0."
function addend!(s::Simplifier, array::Int, value::Int, index::Ints)
    haskey(s.sums, value) && dtype_at(s.writer, value) <: AbstractFloat || return 0
    (; op, args), here = s.sums[value], last(s.writer.blocks)
    is_old(id::Int) = any(load -> load.result == id && load.args == index && any(i -> i === load, here), s.fresh[array])
    is_old(args[1]) && return op === :add ? args[2] : pure!(s, :negative, dtype_at(s.writer, value), [args[2]])
    return op === :add && is_old(args[2]) ? args[1] : 0
end

function simplify_block!(s::Simplifier, code::Code, block::Instructions)::Nothing
    w = s.writer
    for instruction in block
        (; op, result, array, param), args = instruction, s.renamed[instruction.args]
        w.source, dtype = instruction.source, result == 0 ? Nothing : code.dtypes[result]
        if op === :literal
            s.renamed[result] = constant!(s, param)
        elseif op === :load && is_input(code, array)
            s.renamed[result] = pure!(s, op, dtype, args, array)
        elseif op === :load && array != STACK && last(s.levels).kind === :vector && !isempty(args) && s.depths[args[1]] < length(s.levels)
            # No round of an `each` reads what another writes.
            s.renamed[result] = value = define!(s, dtype, length(s.levels) - 1)
            push!(w.blocks[end-1], Instruction(op, value, args, array, nothing, NO_BLOCKS, w.source))
        elseif haskey(PRIMITIVES, op) && op !== :call
            s.renamed[result] = elementwise!(s, op, dtype, args)
        else
            value = result == 0 ? 0 : (s.renamed[result] = define!(s, dtype, length(s.levels) + is_loop(instruction)))
            blocks = Instructions[]
            for inner in instruction.blocks
                push!(s.levels, Level(is_innermost_each(instruction) ? :vector : is_loop(instruction) ? :loop : :branch))
                push!(blocks, block!(() -> simplify_block!(s, code, inner), w))
                pop!(s.levels)
            end
            w.source = instruction.source
            # An addition in place has a cheaper gradient than a load and a store.
            addend = op === :store && array != STACK ? addend!(s, array, args[1], args[2:end]) : 0
            addend == 0 ? add!(w, op, value, args, array, param, blocks) : write!(w, :accumulate, array, addend, args[2:end])
            array == 0 || (op === :load ? push!(s.fresh[array], last(last(w.blocks))) : empty!(s.fresh[array]))
            param isa Call && foreach(a -> empty!(s.fresh[a]), param.arrays)
        end
    end
end

"What the outputs, the checks and the stack need."
struct Liveness
    values::Mask
    arrays::Mask
    instructions::IdSet{Instruction}
end

function mark_live!(live::Liveness, block::Instructions)::Bool
    any_live = false
    for instruction in Iterators.reverse(block)
        (; op, result, args, array, param) = instruction
        is_live = op === :check || op === :reserve || op === :release || (result != 0 && live.values[result]) ||
                  (is_write(instruction) && (array == STACK || live.arrays[array])) ||
                  (param isa Call && any(a -> live.arrays[a], call_outputs(param)))
        for inner in instruction.blocks
            is_live |= mark_live!(live, inner)
        end
        is_live || continue
        any_live = true
        push!(live.instructions, instruction)
        foreach(arg -> live.values[arg] = true, args)
        array == 0 || (live.arrays[array] = true)
        param isa Call && foreach(a -> live.arrays[a] = true, param.arrays)
    end
    return any_live
end

function without_dead_code(code::Code)
    arrays = Bool[!is_local(code, array) for array in 1:array_count(code)]
    live, count = Liveness(fill(false, length(code.dtypes)), arrays, IdSet{Instruction}()), -1
    while length(live.instructions) != count
        count = length(live.instructions)
        mark_live!(live, code.body)
    end
    locals = code.locals[arrays[end-length(code.locals)+1:end]]
    return Code(code.inputs, code.outputs, locals, code.dtypes, live_part(code.body, live.instructions, cumsum(arrays)))
end

function live_part(block::Instructions, live::IdSet{Instruction}, numbers::Ints)::Instructions
    kept = Instruction[]
    for instruction in block
        instruction in live || continue
        (; op, result, args, array, param, blocks, source) = instruction
        param isa Call && (param = Call(param.program, numbers[param.arrays]))
        inner = Instructions[live_part(b, live, numbers) for b in blocks]
        push!(kept, Instruction(op, result, args, array == 0 ? 0 : numbers[array], param, inner, source))
    end
    return kept
end
