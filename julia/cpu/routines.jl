# The steps of a plan that are not loops over elements. Each is a function
# `(routine, bases, dtype)` over views that lowering has laid out as it needs them.

"A call to `func`. Only `output` is written; it may be read as well."
mutable struct Routine  # or each call would box a copy
    const func::Function
    const dtype::DataType
    const inputs::Vector{View}
    const output::Union{Nothing,View}
    const source::Source
end

run_routine(routine::Routine, bases::Vector{Address}) = routine.func(routine, bases, routine.dtype)

@noinline guard_failure(source::Source) =
    ProgramError(:guard, "a value differs from the one that the program was traced for", source)

function check_guard(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T}
    x, expected = routine.inputs
    a, b = address(bases, x), address(bases, expected)
    same = true
    @simd for i in 1:element_count(x)
        same &= isequal(load(T, a, i), load(T, b, i))
    end
    same || throw(guard_failure(routine.source))
    return nothing
end

function find_true_positions(routine::Routine, bases::Vector{Address}, ::Type{Bool})
    mask, output = only(routine.inputs), routine.output::View
    from, to = address(bases, mask), address(bases, output)
    found, expected = 0, element_count(output)
    for i in 1:element_count(mask)
        load(Bool, from, i) && (found += 1) <= expected && store!(to, i - 1, found)
    end
    found == expected || throw(guard_failure(routine.source))
    return nothing
end

function count_up(routine::Routine, bases::Vector{Address}, ::Type{Int64})
    output = routine.output::View
    to = address(bases, output)
    foreach(i -> store!(to, i - 1, i), 1:element_count(output))
end

"Turn indices (all inputs but the first) into byte offsets from the start of the first input."
function locate_indices(routine::Routine, bases::Vector{Address}, ::Type{Int64})
    x, output = routine.inputs[1], routine.output::View
    to = address(bases, output)
    for axis in 1:length(routine.inputs)-1
        from, size, stride = address(bases, routine.inputs[axis+1]), x.shape[axis], x.strides[axis]
        for i in 1:element_count(output)
            index = load(Int64, from, i)
            -size <= index < size || throw(index_error(index, size, routine.source))
            offset = ifelse(index < 0, index + size, index) * stride
            store!(to, axis == 1 ? offset : offset + load(Int64, to, i), i)
        end
    end
end

@noinline index_error(index::Int, size::Int, source::Source) =
    ProgramError(:index, "index $index is out of bounds for an axis of size $size", source)

"Call `f(indexed, packed, j)` for element `j` of each row that `offsets` picks."
@inline function each_picked(f, bases::Vector{Address}, indexed::View, offsets::View, packed::View)
    rows = element_count(offsets)
    rows == 0 && return
    width = element_count(packed) ÷ rows
    origin, table, row = address(bases, indexed), address(bases, offsets), address(bases, packed)
    for i in 1:rows
        picked = origin + load(Int64, table, i)
        for j in 1:width
            f(picked, row, j)
        end
        row += width * item_size(packed.dtype)
    end
end

function gather_rows(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T}
    x, offsets = routine.inputs
    each_picked((from, to, j) -> store!(to, load(T, from, j), j), bases, x, offsets, routine.output)
end

function scatter_rows(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T}
    offsets, v = routine.inputs
    each_picked((to, from, j) -> store!(to, load(T, from, j), j), bases, routine.output, offsets, v)
end

function scatter_add_rows(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T}
    offsets, v = routine.inputs
    each_picked(bases, routine.output, offsets, v) do to, from, j
        store!(to, numpy_add(load(T, to, j), load(T, from, j)), j)
    end
end

"Running sums along the middle axis of a dense array of rank 3."
function running_sums(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T}
    x = only(routine.inputs)
    from, to = address(bases, x), address(bases, routine.output::View)
    outer, size, inner = x.shape
    for block in 0:outer-1, i in 1:size*inner
        at = block * size * inner + i
        value = load(T, from, at)
        store!(to, i <= inner ? value : numpy_add(load(T, to, at - inner), value), at)
    end
end

function sort_rows(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T}
    x = only(routine.inputs)
    width = last(x.shape)
    from, to = address(bases, x), address(bases, routine.output::View)
    keys, order = Vector{T}(undef, width), Ints(undef, width)
    for before in 0:max(width, 1):element_count(x)-1
        # Adding zero turns -0.0 into 0.0, which NumPy sorts as equals.
        foreach(i -> keys[i] = numpy_add(load(T, from, before + i), zero(T)), 1:width)
        sortperm!(order, keys; alg=MergeSort, lt=sorts_before)
        foreach(i -> store!(to, order[i] - 1, before + i), 1:width)
    end
end

"A routine that raises if any element of its dense input is true."
struct RefuseIfAny <: Function
    message::String
end

function (refusal::RefuseIfAny)(routine::Routine, bases::Vector{Address}, ::Type{Bool})
    fails = only(routine.inputs)
    from = address(bases, fails)
    any(i -> load(Bool, from, i), 1:element_count(fails)) || return nothing
    throw(ProgramError(:undefined, refusal.message, routine.source))
end
