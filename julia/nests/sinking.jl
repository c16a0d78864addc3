# A value may be computed in every round and count in few, as a distance does beyond a cut-off. Computing
# it again in the branch that uses it takes its gradient there too. The copies merge again afterwards.

"For each block, the instructions to repeat at its start: those whose gradients all come from inside it."
function sinkable(code::Code, activity::Activity)
    # For each value, the blocks from the outermost down to the one that holds all its active uses.
    uses, found = Dict{Int,Vector{Instructions}}(), IdDict{Instructions,Instructions}()
    find_sinkable!(found, uses, code, activity, Instructions[code.body])
    return found
end

function find_sinkable!(found, uses::Dict{Int,Vector{Instructions}}, code::Code, activity::Activity, path::Vector{Instructions})::Nothing
    for instruction in Iterators.reverse(last(path))
        (; op, result, args, array) = instruction
        for inner in instruction.blocks
            find_sinkable!(found, uses, code, activity, [path; [inner]])
            # Nothing sinks into a loop.
            is_loop(instruction) && map!(p -> any(b -> b === inner, p) ? path : p, values(uses))
        end
        isempty(instruction.blocks) && is_active(activity, instruction) || continue
        is_pure = result != 0 && (op !== :load || is_input(code, array))
        home = is_pure ? get(uses, result, path) : path
        length(home) > length(path) && pushfirst!(get!(Instructions, found, last(home)), instruction)
        for arg in args
            other = get(uses, arg, home)
            shared = count(i -> all(k -> home[k] === other[k], 1:i), 1:min(length(home), length(other)))
            activity.values[arg] && (uses[arg] = home[1:shared])
        end
    end
end

function with_sunk_values(code::Code, activity::Activity)
    w = Writer(code.inputs, code.outputs, code.locals, code.dtypes)
    add_sunk!(w, code.body, sinkable(code, activity), collect(eachindex(code.dtypes)))
    return w.code
end

function add_sunk!(w::Writer, block::Instructions, sunk::IdDict{Instructions,Instructions}, renamed::Ints)::Nothing
    for (; op, result, args, array, param, source) in get(sunk, block, Instruction[])
        w.source = source
        renamed[result] = add!(w, op, new_value!(w, dtype_at(w, result)), renamed[args], array, param)
    end
    for (; op, result, args, array, param, blocks, source) in block
        inner = Instructions[block!(() -> add_sunk!(w, b, sunk, renamed), w) for b in blocks]
        w.source = source
        add!(w, op, result, renamed[args], array, param, inner)
    end
    foreach(instruction -> renamed[instruction.result] = instruction.result, get(sunk, block, Instruction[]))
end
