# A function of single numbers as statements on whole arrays, for broadcasting, `map` and reductions. It is
# staged once, and `where` picks between the sides of its branches. One with an effect or a loop is left alone.

"A number that stands for each element of `x`, which is a number or an array."
function any_element(path::Path, x)
    T = type_of(x)
    T <: AbstractArray || return x
    is_whole(T) || cannot_stage()
    dtype, tape = eltype(T)::DataType, path.stage.tape
    whole = traced(tape, x)
    return add_early!(path.stage, :argument, dtype, whole, nothing, full_range(dtype), has_gradient(node_on(tape, whole)))
end

"The array of this `shape` whose elements `f(path)` stages, or `nothing` if that cannot be done."
function lifted(f, tape::Tape, shape::Ints)::Union{Nothing,Traced}
    stage, refusal, source = Stage(; tape, source=tape.builder.source), tape.refusal, tape.builder.source
    path = Path(stage, Block(stage.preamble))
    result = try
        value = f(path)
        is_dtype(type_of(value)) ? staged(path, value) : nothing
    catch error
        error isa InterruptException ? rethrow() : nothing
    finally
        tape.refusal = refusal
    end
    is_pure = stage.omissions == 0 && !stage.catches && !any(is_written, stage.segments) &&
              all(number -> haskey(stage.births, stage.places[number].owner), keys(path.written))
    result !== nothing && is_pure && is_elementwise(path.block) || return nothing
    values, failures = Vector{Traced}(undef, length(stage.values)), Traced[]
    for block in (stage.preamble, path.block)
        lift_block!(tape, block, stage, values, IdDict{Variable,Traced}(), failures, length(shape))
    end
    tape.builder.source = source
    tape.replayed && guards_domains() && !isempty(failures) && guard_against(foldl((a, b) -> a .| b, failures))
    return Primitives.broadcast_to(values[result.id], shape)
end

function is_elementwise(block::Block)::Bool
    return all(block.items) do (; op, place, blocks)
        place isa Access ? op === :load && !place.is_offset && is_dtype(element_type(place.segment.memory)) :
        !(op in (:for, :call, :start, :same, :allocate)) && all(is_elementwise, blocks)
    end
end

function lift_block!(
    tape::Tape, block::Block, stage::Stage, values::Vector{Traced}, variables::IdDict{Variable,Traced}, failures::Vector{Traced}, rank::Int,
)::Nothing
    builder = tape.builder
    for (; op, result, args, place, param, blocks, source) in block.items
        source === NO_SOURCE || (builder.source = source)
        if op === :if
            condition, yes, no, first, second = values[args[1]], copy(variables), copy(variables), Traced[], Traced[]
            lift_block!(tape, blocks[1], stage, values, yes, first, rank)
            lift_block!(tape, blocks[2], stage, values, no, second, rank)
            append!(failures, Traced[x .& condition for x in first], Traced[x .& (~).(condition) for x in second])
            # In the order in which they are written, so that equal functions give equal programs.
            foreach_item(Block(nothing, Item[(blocks[1]::Block).items; (blocks[2]::Block).items], 0, nothing, false, false)) do item::Item
                item.op === :store || return
                a, b = get(yes, item.place, nothing), get(no, item.place, nothing)
                variables[item.place] = a === nothing ? b : b === nothing || a.id == b.id ? a : ifelse.(condition, a, b)
            end
        elseif op === :check
            push!(failures, (~).(values[args[1]]))
        elseif op === :store
            variables[place] = values[args[1]]
        else
            dtype = stage.values[result].dtype
            values[result] = op === :literal ? literal_operand(tape, param) : op === :input ? traced(tape, place) : op === :argument ? padded(place, rank) :
                             place isa Variable ? variables[place] : place isa Access ? gathered(tape, place.segment.memory, values[args[1]]) :
                             op === :cast ? Primitives.cast(values[args[1]], dtype) :
                             dtype <: Inexact ? IR.apply(op, values[args], Any[]) : emit(builder, op, values[args])
        end
    end
end

"Whole numbers are most often part of the formula, and others its parameters."
literal_operand(tape::Tape, x) = isinteger(x) && abs(x) <= 1 || x isa Integer ? IR.literal(tape.builder, typeof(x), x) : traced(tape, x)

function gathered(tape::Tape, memory::Memory, index::Traced)
    count = stored_count(memory)
    # A side that is not taken may have any index.
    return Primitives.gather(window(tape, first_place(memory), [count]), IR.make_tuple(tape.builder, [min.(max.(index, 0), count - 1)]))
end
