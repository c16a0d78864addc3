# How the reverse sweep comes by the values of the forward sweep. It computes the cheap ones again, and
# the forward sweep leaves the others on the stack. An array may instead be *restored*: the elements that
# are overwritten go on the stack, and the reverse sweep undoes each write, so that it can read the rest.

"A block of the primal code whose reverse is being written."
@kwdef mutable struct Scope
    const block::Instructions
    "The loop whose body it is, if any, and how many loops it is in."
    const loop::Union{Nothing,Instruction}
    const depth::Int
    "About how often it runs."
    const weight::Float64
    "For each primal value at hand, the same in the reverse code."
    const values::Dict{Int,Int} = Dict{Int,Int}()
    "Those among them that come from the stack."
    const saved::Ints = Int[]
    "For each value that it defines, the sum of its gradients so far, and a variable for those from inner blocks."
    const gradients::Dict{Int,Int} = Dict{Int,Int}()
    const variables::Dict{Int,Int} = Dict{Int,Int}()
end

"Where everything is in the primal code. Positions are those of `flattened`."
struct Layout
    defined::Dict{Int,Instruction}
    "The first and the last position of each instruction, with all that it holds."
    spans::IdDict{Instruction,UnitRange{Int}}
    "For each value, the block that defines it, and how many loops that is in."
    homes::Dict{Int,Instructions}
    depths::Ints
    "For each array, the positions of its writes."
    writes::Vector{Ints}
end

function Layout(code::Code)
    layout = Layout(definitions(code), IdDict(), Dict(), zeros(Int, length(code.dtypes)), Ints[Int[] for _ in 1:array_count(code)])
    lay_out!(layout, code.body, 0, 0)
    return layout
end

function lay_out!(layout::Layout, block::Instructions, position::Int, depth::Int)::Int
    for instruction in block
        position += 1
        (; result, blocks), start, inner_depth = instruction, position, depth + is_loop(instruction)
        is_write(instruction) && push!(layout.writes[instruction.array], position)
        result == 0 || ((layout.homes[result], layout.depths[result]) = (isempty(blocks) ? block : blocks[1], inner_depth))
        foreach(inner -> position = lay_out!(layout, inner, position, inner_depth), blocks)
        layout.spans[instruction] = start:position
    end
    return position
end

@kwdef mutable struct Sweep
    const writer::Writer
    const primal::Code
    const layout::Layout
    const activity::Activity
    "For each primal array, the reverse code's array of its values, if it is an input or restored, and of its gradient."
    const arrays::Ints
    const adjoints::Ints
    const scopes::Vector{Scope} = Scope[]
    "The values that each primal block must save."
    const saved::IdDict{Instructions,Ints} = IdDict{Instructions,Ints}()
    "The position of the primal instruction that is being reversed."
    position::Int = 0
    "For each array, about how many of its elements are read again, and how many are written."
    const reads::Vector{Float64} = zeros(length(arrays))
    const writes::Vector{Float64} = zeros(length(arrays))
end

"Whether a load would give the same if it were made now."
function can_reload(sweep::Sweep, load::Instruction)
    (; spans, depths, writes) = sweep.layout
    sweep.arrays[load.array] == 0 && return false
    loops = Instruction[s.loop for s in sweep.scopes if s.loop !== nothing && s.depth > depths[load.result]]
    since = first(spans[load]):(isempty(loops) ? sweep.position : last(spans[first(loops)]))
    return !any(in(since), writes[load.array])
end

function is_cheap(op::Symbol, dtype::DataType)
    op === :stop_gradient && return true
    (; linear, compares, simd, singular, smooth) = traits(op)
    return linear === :jointly || linear === :separately || compares !== nothing || dtype === Bool ||
           (simd !== nothing && singular === nothing && !smooth && op !== :logaddexp && op !== :chain_divide)
end

"More operations than this cost more than the stack does."
const MAX_RECOMPUTED = 10

"How many operations it takes to compute `value` again from what is at hand, or costs little because it changes seldom."
function recomputation(sweep::Sweep, value::Int, depth::Int, limit::Int)::Int
    (; op, args) = instruction = sweep.layout.defined[value]
    is_free = op === :literal || sweep.layout.depths[value] < depth || any(s -> haskey(s.values, value), sweep.scopes)
    is_free && return 0
    limit > 0 && (op === :load ? can_reload(sweep, instruction) : is_cheap(op, sweep.primal.dtypes[value])) || return MAX_RECOMPUTED + 1
    # An index is needed for the gradient's own array in any case.
    op === :load && return 1
    return foldl((cost, arg) -> cost + recomputation(sweep, arg, depth, limit - cost), args; init=1)
end

"A value of the primal code, in the reverse code."
function recall!(sweep::Sweep, value::Int)::Int
    for scope in sweep.scopes
        haskey(scope.values, value) && return scope.values[value]
    end
    (; op, args, array, param), w = sweep.layout.defined[value], sweep.writer
    depth, result = sweep.layout.depths[value], new_value!(w, sweep.primal.dtypes[value])
    scope = sweep.scopes[findlast(s -> s.depth == depth, sweep.scopes)::Int]
    if recomputation(sweep, value, depth, MAX_RECOMPUTED) > MAX_RECOMPUTED
        push!(scope.saved, value)
        return scope.values[value] = result
    end
    array == 0 || (sweep.reads[array] += scope.weight)
    add!(w, op, result, Int[recall!(sweep, arg) for arg in args], array == 0 ? 0 : sweep.arrays[array], param)
    op === :literal || (last(sweep.scopes).values[value] = result)
    return result
end

"""
Take or give back room for values of these `dtypes`, `count` times over, and return where each starts.
The rounds of a vector loop lie side by side, so that it stays one.
"""
function stack_room!(w::Writer, op::Symbol, dtypes::Vector{DataType}, count::Int)
    scaled(slots::Int) = compute!(w, :multiply, Int64, count, literal!(w, slots))
    offsets = cumsum([0; map(slot_count, dtypes)])
    start = compute!(w, op, Int64, scaled(last(offsets)))
    return Int[compute!(w, :add, Int64, start, scaled(offset)) for offset in offsets[1:end-1]]
end

slot!(w::Writer, start::Int, dtype::DataType, counter::Int) =
    counter == 0 ? start : compute!(w, :add, Int64, start, compute!(w, :multiply, Int64, counter, literal!(w, slot_count(dtype))))

"Add `block`, and at its end the saving of the values that its reverse needs."
function recording_block!(w::Writer, block::Instructions, saved::IdDict{Instructions,Ints}, starts::Ints=Int[], counter::Int=0)::Nothing
    for instruction in block
        (; op, result, args, array, param, source) = instruction
        is_vector = is_innermost_each(instruction) && !isempty(saved[instruction.blocks[1]])
        room = is_vector ? stack_room!(w, :reserve, w.code.dtypes[saved[instruction.blocks[1]]], args[1]) : Int[]
        blocks = Instructions[block!(() -> recording_block!(w, inner, saved, room, is_vector * result), w) for inner in instruction.blocks]
        w.source = source
        add!(w, op, result, args, array, param, blocks)
    end
    values = saved[block]
    isempty(values) && return
    counter == 0 && (starts = stack_room!(w, :reserve, w.code.dtypes[values], literal!(w, 1)))
    for (value, start) in zip(values, starts)
        write!(w, :store, STACK, value, [slot!(w, start, dtype_at(w, value), counter)])
    end
end

"Move the whole of each of these arrays onto the stack, or with `:release` back from it."
function move_arrays!(w::Writer, op::Symbol, arrays::Ints)
    for array in arrays
        type = array_type(w.code, array)
        start = only(stack_room!(w, op, [type.dtype], literal!(w, prod(type.shape))))
        for_elements!(w, type) do index
            slot = [slot!(w, start, type.dtype, index[1])]
            op === :reserve ? write!(w, :store, STACK, load!(w, array, index), slot) :
            write!(w, :store, array, add!(w, :load, new_value!(w, type.dtype), slot, STACK), index)
        end
    end
end
