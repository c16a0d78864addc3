# Primitives that rearrange elements by a pattern fixed in the program.

@primitive reshape(x::ArrayType, shape::Ints) = begin
    @expect all(>=(0), shape) && prod(shape) == prod(x.shape) "cannot reshape $x to $shape"
    with_shape(x, shape)
end
@diffrule reshape(x, shape) x reshape(dy, shape_of(x))

@primitive permute(x::ArrayType, axes::Ints) = begin
    @expect length(axes) == length(x.shape) && isperm(axes .+ 1) "cannot permute $x by $axes"
    with_shape(x, x.shape[axes.+1])
end
@diffrule permute(x, axes) x permute(dy, invperm(axes .+ 1) .- 1)

@primitive broadcast_to(x::ArrayType, shape::Ints) = begin
    fits = all(>=(0), shape) && broadcast_shapes(x.shape, shape) == shape
    @expect fits "cannot broadcast $x to $shape"
    with_shape(x, shape)
end
@diffrule broadcast_to(x, shape) x dy

function check_region(x::ArrayType, start::Ints, step::Ints, shape::Ints)
    ranks_fit = length(start) == length(step) == length(x.shape) && count(!=(0), step) == length(shape)
    @expect ranks_fit "the slice does not have the rank of $x"
    kept = 0
    for (size, first, stride) in zip(x.shape, start, step)
        n = stride == 0 ? 1 : shape[kept+=1]
        inside = n == 0 || (n > 0 && 0 <= first < size && 0 <= first + widemul(n - 1, stride) < size)
        @expect inside "the slice reaches outside $x"
    end
end

"A regular region of `x`. An axis whose `step` is 0 is indexed by an integer and dropped."
@primitive slice(x::ArrayType, start::Ints, step::Ints, shape::Ints) = begin
    check_region(x, start, step, shape)
    with_shape(x, shape)
end
@diffrule slice(x, start, step, shape) x add_slice(zeros_like(x), dy, start, step)

function written_type(x::ArrayType, v::ArrayType, start::Ints, step::Ints)
    @expect x.dtype === v.dtype && x.device === v.device "cannot write $v into $x"
    check_region(x, start, step, v.shape)
    return x
end

"`x` with a region replaced by `v`. The executor writes in place where it can."
@primitive set_slice(x::ArrayType, v::ArrayType, start::Ints, step::Ints) =
    written_type(x, v, start, step)
@diffrule set_slice(x, v, start, step) x set_slice(dy, zeros_like(v), start, step)
@diffrule set_slice(x, v, start, step) v slice(dy, start, step, shape_of(v))

"`x` with `v` added to a region."
@primitive add_slice(x::ArrayType, v::ArrayType, start::Ints, step::Ints) =
    written_type(x, v, start, step)
@diffrule add_slice(x, v, start, step) x dy
@diffrule add_slice(x, v, start, step) v slice(dy, start, step, shape_of(v))

check_axis(x::ArrayType, axis::Int) = @expect 0 <= axis < length(x.shape) "$x has no axis $axis"

"The `start` of each of `parts` when they are laid end to end along `axis`."
function part_starts(parts::TupleType, axis::Int)
    offset = 0
    return map(parts.elements) do part::ArrayType
        offset += part.shape[axis+1]
        with_entry(zero(part.shape), axis, offset - part.shape[axis+1])
    end
end

@primitive concatenate(parts::TupleType, axis::Int) = begin
    @expect !isempty(parts.elements) "nothing to concatenate"
    model = first(parts.elements)::ArrayType
    flat(t::ArrayType) = (check_axis(t, axis); with_shape(t, with_entry(t.shape, axis, 0)))
    @expect allequal(flat, parts.elements) "cannot concatenate $parts"
    size = sum(t -> (t::ArrayType).shape[axis+1], parts.elements)
    with_shape(model, with_entry(model.shape, axis, size))
end
@diffrule concatenate(parts, axis) parts begin
    starts, step, tangent = part_starts(parts.type, axis), ones(Int, rank_of(dy)), TupleTangent()
    for (i, type::ArrayType) in enumerate(element_types(parts))
        tangent.parts[i-1] = slice(dy, starts[i], step, type.shape)
    end
    tangent
end

"A tuple of consecutive pieces of `x`."
@primitive split_axis(x::ArrayType, axis::Int, sizes::Ints) = begin
    check_axis(x, axis)
    @expect all(>=(0), sizes) && sum(sizes) == x.shape[axis+1] "cannot split $x into $sizes"
    TupleType(IRType[with_shape(x, with_entry(x.shape, axis, size)) for size in sizes])
end
@diffrule split_axis(x, axis, sizes) x begin
    starts, step = part_starts(y.type, axis), ones(Int, rank_of(x))
    used = sort!(collect(keys(dy.parts)))
    foldl((dx, i) -> add_slice(dx, dy.parts[i], starts[i+1], step), used; init=zeros_like(x))
end

function flip(x::Traced, axis::Int)
    shape = shape_of(x)
    start = with_entry(zero(shape), axis, shape[axis+1] - 1)
    return slice(x, start, with_entry(ones(Int, length(shape)), axis, -1), shape)
end
