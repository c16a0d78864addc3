# Writing the items of a path. Equal computations are shared, and what the ranges of integers settle is folded.

const ANY_INTEGER = Bounds((typemin(Int64), typemax(UInt64)))

full_range(dtype::DataType)::Bounds = dtype === Int64 ? (typemin(Int64), typemax(Int64)) : dtype === UInt64 ? (0, typemax(UInt64)) :
                                      dtype <: Integer ? (typemin(dtype), typemax(dtype)) : ANY_INTEGER

bounds_of(x)::Bounds = x isa Staged ? x.bounds : x isa Integer ? (x, x) : full_range(type_of(x))

function add_item!(path::Path, op::Symbol, args::Ints, place=nothing, param=nothing, blocks::Vector{Any}=Any[]; result::Int=0)
    push!(path.block.items, Item(op, result, args, place, param, blocks, path.stage.source))
    return nothing
end

function new_value!(stage::Stage, block::Block, dtype::DataType, bounds::Bounds=full_range(dtype), is_varied::Bool=false)
    return last(push!(stage.values, Staged(length(stage.values) + 1, dtype, block, bounds, is_varied && dtype <: Inexact)))
end

function add_value!(path::Path, op::Symbol, dtype::DataType, args::Ints, place=nothing, bounds::Bounds=full_range(dtype), is_varied::Bool=true)
    value = new_value!(path.stage, path.block, dtype, bounds, is_varied)
    add_item!(path, op, args, place; result=value.id)
    return value
end

"A value that is at hand before the code starts."
function add_early!(stage::Stage, op::Symbol, dtype::DataType, place, param, bounds::Bounds, is_varied::Bool)
    value = new_value!(stage, stage.preamble, dtype, bounds, is_varied)
    push!(stage.preamble.items, Item(op, value.id, Int[], place, param, Any[], NO_SOURCE))
    return value
end

"The number `x` as a value of the code."
function staged(path::Path, x)::Staged
    x isa Staged && return x
    x isa Start && return add_value!(path, :start, Int64, Int[], x.segment)
    x isa Derived && cannot_stage()
    stage = path.stage
    known = get(stage.imported, x, nothing)
    known === nothing || return known
    x isa Complex && return staged(path, operation!(path, :complex, typeof(x), Any[real(x), imag(x)]))
    value = x isa Scalar ? add_early!(stage, :input, type_of(x), x, nothing, full_range(type_of(x)), has_gradient(x.node)) :
            add_early!(stage, :literal, typeof(x), nothing, x, bounds_of(x), false)
    return stage.imported[x] = value
end

ids_of(path::Path, values::Vector{Any}) = Int[staged(path, values[i]).id for i in eachindex(values)]

function result_bounds(op::Symbol, dtype::DataType, args::Vector{Any})::Bounds
    dtype <: Integer && dtype !== Bool && type_of(args[end]) <: Integer || return full_range(dtype)
    (a, b), (c, d), (least, most) = bounds_of(args[max(end - 1, 1)]), bounds_of(args[end]), full_range(dtype)
    is_small = max(abs(a), abs(b)) <= typemax(Int64) && max(abs(c), abs(d)) <= typemax(Int64)
    low, high = op === :cast ? (c, d) : op === :add ? (a + c, b + d) : op === :subtract ? (a - d, b - c) : op === :negative ? (-d, -c) :
                op === :multiply && is_small ? (min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)) :
                op === :where ? (min(a, c), max(b, d)) : op === :minimum ? (min(a, c), min(b, d)) : op === :maximum ? (max(a, c), max(b, d)) :
                op === :remainder && c > 0 ? (Int128(0), d - 1) : op === :floor_divide && c == d > 0 ? (fld(a, c), fld(b, c)) :
                op === :bitwise_and && c >= 0 ? (Int128(0), d) : (least, most)
    return least <= low && high <= most ? (low, high) : (least, most)
end

"The value of an operation on integers or booleans if their ranges settle it, or else `nothing`."
function folded(op::Symbol, dtype::DataType, args::Vector{Any})
    op === :where && return args[1] isa Bool ? args[args[1] ? 2 : 3] : nothing
    op === :cast && type_of(args[1]) === dtype && return args[1]
    type_of(args[1]) <: Integer || return nothing
    op === :invert && return args[1] isa Bool ? !args[1] : nothing
    length(args) == 2 || return nothing
    x, y = args
    (a, b), (c, d) = bounds_of(x), bounds_of(y)
    op === :less && return b < c ? true : a >= d ? false : nothing
    op === :less_equal && return b <= c ? true : a > d ? false : nothing
    (op === :equal || op === :not_equal) && return b < c || d < a ? op === :not_equal : x === y || a == b == c == d ? op === :equal : nothing
    if dtype === Bool && (op === :bitwise_and || op === :bitwise_or)
        return x isa Bool ? (x == (op === :bitwise_or) ? x : y) : y isa Bool ? (y == (op === :bitwise_or) ? y : x) : nothing
    end
    (op === :add || op === :subtract) && c == d == 0 && return x
    op === :add && a == b == 0 && return y
    op === :multiply && return c == d == 1 ? x : a == b == 1 ? y : nothing
    return nothing
end

"The elementwise primitive `op` on numbers."
function operation!(path::Path, op::Symbol, dtype::DataType, args::Vector{Any})
    value = folded(op, dtype, args)
    value === nothing || return value
    op === :cast && args[1] isa Real && dtype <: Float && return convert(dtype, args[1])
    bounds = result_bounds(op, dtype, args)
    bounds[1] == bounds[2] && return convert(dtype, bounds[1])
    ids, stage = ids_of(path, args), path.stage
    key = (op, dtype, ids[1], get(ids, 2, 0), get(ids, 3, 0))
    known = get(stage.known, key, nothing)
    known !== nothing && encloses(known.block, path.block) && return known
    is_varied = passes_gradient(op, dtype) && any(id -> stage.values[id].is_varied, ids)
    return stage.known[key] = add_value!(path, op, dtype, ids, nothing, bounds, is_varied)
end

integer!(path::Path, op::Symbol, a, b) = operation!(path, op, Int64, Any[a, b])
test!(path::Path, op::Symbol, a, b) = operation!(path, op, Bool, Any[a, b])

"Stop the run unless `condition` holds."
function check!(path::Path, condition, number::Int=LEFT_OUT)
    condition === false && throw(Throws())
    condition === true || add_item!(path, :check, [staged(path, condition).id], nothing, number)
    return nothing
end

function compute(path::Path, form::Form, args::Vector{Any}, _)
    builder, values, xs = Builder(), Any[], Traced[]
    for x in args
        x isa Real && isconcretetype(form.dtypes) && (x = convert(IR.real_dtype(form.dtypes), x))
        push!(xs, x isa Real ? IR.literal(builder, typeof(x), x) : IR.input(builder, ArrayType(type_of(x), Int[])))
        x isa Real || (resize!(values, xs[end].id)[end] = x)
    end
    result = build_form(form, xs, true)
    resize!(values, length(builder.statements))
    for (id, (; op, args, params, type)) in enumerate(builder.statements)
        if op === :guard
            check!(path, values[args[1]])
        elseif op !== :input
            values[id] = op === :literal ? params[2] : operation!(path, op, (type::ArrayType).dtype, values[args])
        end
    end
    return values[result.id]
end

decided(path::Path, x) = x isa Shadow ? cannot_stage(; wants_constant=true) : x

new_variable(dtype::DataType, points_into::Union{Nothing,Segment}=nothing) = Variable(ArrayType(dtype, Int[]), points_into)
store!(path::Path, variable::Variable, value) = add_item!(path, :store, [staged(path, value).id], variable)
load!(path::Path, variable::Variable, bounds::Bounds=full_range(variable.type.dtype)) =
    add_value!(path, :load, variable.type.dtype, Int[], variable, bounds)

"Add a loop of `count` rounds. `f(inner, counter)` writes one, and has no branches."
function counted!(f, path::Path, count)
    inner = Path(path.stage, Block(path.block), path.written, path.registers, path.pc, path.made)
    counter = new_value!(path.stage, inner.block, Int64, Bounds((0, max(bounds_of(count)[2] - 1, 0))))
    f(inner, counter)
    add_item!(path, :for, [staged(path, count).id], nothing, nothing, Any[inner.block]; result=counter.id)
end

# Branches

"Add to the number of open paths in `block` and in the branches around it."
function count_paths!(block::Block, change::Int)
    while true
        block.paths += change
        block.other === nothing && return
        block = block.parent::Block
    end
end

"Add a branch to `block`, and return its two sides, in which no path is open yet."
function add_branch!(path::Path, block::Block, condition::Staged)
    yes, no = Block(block), Block(block)
    yes.other, no.other, yes.paths, no.paths = no, yes, 0, 0
    push!(block.items, Item(:if, 0, [condition.id], nothing, nothing, Any[yes, no], path.stage.source))
    return yes, no
end

function move!(path::Path, block::Block)
    count_paths!(path.block, -1)
    count_paths!(block, 1)
    path.block = block
    return path
end

"`path` goes on where `condition` holds, and the result where it does not."
function fork!(path::Path, condition)
    yes, no = add_branch!(path, path.block, staged(path, condition))
    move!(path, yes)
    count_paths!(no, 1)
    return Path(path, no)
end

"Have a run that comes this way stop."
function kill!(path::Path)
    block = path.block
    count_paths!(block, -1)
    while true
        block.is_dead = true
        push!(empty!(block.items), Item(:check, 0, [staged(path, false).id], nothing, LEFT_OUT, Any[], path.stage.source))
        block.other !== nothing && block.other.is_dead || return
        block = block.parent::Block
    end
end

"Turn the branches around `path` whose other sides are dead into checks."
function straighten!(path::Path)
    while (block = path.block; block.other !== nothing && block.other.is_dead && block.paths == 1)
        parent = block.parent::Block
        branch = last(parent.items)
        branch.op === :if && any(side -> side === block, branch.blocks) && parent.paths == 1 || return
        pop!(parent.items)
        path.block, block.has_moved, source = parent, true, path.stage.source
        condition, path.stage.source = path.stage.values[branch.args[1]], branch.source
        # A value that the side computes is not at hand before it.
        check!(path, branch.blocks[1] === block ? condition : add_value!(path, :invert, Bool, [condition.id]))
        path.stage.source = source
        append!(parent.items, block.items)
    end
end
