# A dotted expression, or a `map`, as statements on whole arrays. If its functions cannot be lifted, Base's own loop is interpreted.

const Dotted = Broadcasted{<:DefaultArrayStyle}

"Fields of a `Broadcasted`."
const FUNCTION, ARGUMENTS = Base.fieldindex(Broadcasted, :f), Base.fieldindex(Broadcasted, :args)

"The call that a dotted `expression` makes for each element, with arrays in place of their elements."
dotted_call(context::Context, expression) = pushfirst!(all_fields(context, field(context, expression, ARGUMENTS)), field(context, expression, FUNCTION))

"A call for one element of a dotted expression."
struct Application{F,A<:Tuple}
    f::F
    args::A
end

# It is interpreted whole, so that ways on which a part has different types may meet after it.
applied(x) = x
applied(x::Application) = x.f(map(applied, x.args)...)
applied(::Type{T}, x) where {T} = convert(T, applied(x))

function application(path::Path, f, args::Vector{Any})
    given = tuple_of(path, args)
    return build(path, Application{dispatch_type(f),type_of(given)}, Any[f, given])
end

"What stands for each element of a dotted `expression`, or of one of its arguments."
function dotted_element(path::Path, expression)
    T = type_of(expression)
    if T <: Broadcasted
        call = dotted_call(path, expression)
        return application(path, call[1], Any[dotted_element(path, call[i]) for i in 2:length(call)])
    end
    T <: Base.RefValue && return field(path, expression, 1)
    T <: Tuple && fieldcount(T) == 1 && return field(path, expression, 1)
    T <: Union{Number,AbstractArray} || cannot_stage()
    return any_element(path, expression)
end

"The size of what `call` broadcasts, which Julia checks."
dotted_shape(tape::Tape, expression) = Int[length(axis) for axis in on_values(tape, Any[axes, expression])]

function has_ruled_function(tape::Tape, expression)::Bool
    type_of(expression) <: Broadcasted || return false
    call = dotted_call(tape, expression)
    return has_elementwise_rule(call) || any(i -> has_ruled_function(tape, call[i]), 2:length(call))
end

"An array for an `expression` in which a function has a rule. That gets whole arrays, so each step is one of its own."
function by_steps(tape::Tape, expression, shape::Ints)
    call = dotted_call(tape, expression)
    for i in 2:length(call)
        type_of(call[i]) <: Broadcasted && (call[i] = by_steps(tape, call[i], shape))
        call[i] === DECLINED && return DECLINED
    end
    # A function with effects runs once for each element of the whole expression.
    dotted_shape(tape, expression) == shape || return DECLINED
    value = has_elementwise_rule(call) && holds_shadows(tape, call[2:end]) ? call_with_rule(tape, Any[Each(call[1]), call[2:end]...]) : DECLINED
    return value === DECLINED ? interpret(tape, Any[broadcast, call...]) : value
end

"Whether `by_steps` gives what Julia's fused loop does: all steps are as large as the whole, and at most one may have effects."
function count_unknown_steps(tape::Tape, expression, shape::Ints)::Int
    type_of(expression) <: Broadcasted || return 0
    call = dotted_call(tape, expression)
    dotted_shape(tape, expression) == shape || return 2
    is_known = has_elementwise_rule(call) || (call[1] isa Function && is_library(parentmodule(call[1])) && call[1] !== rand && call[1] !== randn)
    return sum(i -> count_unknown_steps(tape, call[i], shape), 2:length(call); init=0) + !is_known
end

"The statements for `parts`: an expression, after any type that its elements are converted to."
lifted_expression(tape::Tape, parts::Vector{Any}, shape::Ints) =
    lifted(path -> interpret(path, Any[applied, parts[1:end-1]..., dotted_element(path, parts[end])]), tape, shape)

add_rule((Broadcast.materialize,), Tuple{Dotted}) do tape, call
    expression = call[2]
    shape = dotted_shape(tape, expression)
    if has_ruled_function(tape, expression)
        return !isempty(shape) && count_unknown_steps(tape, expression, shape) <= 1 ? by_steps(tape, expression, shape) : DECLINED
    end
    x = prod(shape) > 0 ? lifted_expression(tape, call[2:2], shape) : nothing
    return x === nothing ? DECLINED : tracked_if_possible(tape, on_values(tape, call), x)
end

tracked_if_possible(tape::Tape, value, x::Traced) = is_trackable(typeof(value)) ? tracked(tape, value, x) : DECLINED

"Whether two elements of `array` may be one in memory, as in `view(x, [1, 1])`. Then Julia reads again what it has written."
function has_repeats(array)::Bool
    array isa Rearranged || return false
    return has_repeats(parent(array)) || (array isa SubArray && !all(index -> index isa Union{Integer,OrdinalRange,Base.Slice} || allunique(index), array.indices))
end

add_rule((Broadcast.materialize!,), Tuple{Numbers,Dotted}) do tape, call
    target, expression = call[2], call[3]
    is_writeable(type_of(target)) && !has_repeats(plain(target)) || return DECLINED
    shape, given = shape_vector(plain(target)), dotted_shape(tape, expression)
    all(i -> given[i] == 1 || given[i] == get(shape, i, 1), eachindex(given)) && length(given) <= length(shape) && prod(shape) > 0 || return DECLINED
    if has_ruled_function(tape, expression)
        count_unknown_steps(tape, expression, shape) <= 1 || return DECLINED
        return interpret(tape, Any[copyto!, target, by_steps(tape, expression, shape)])
    end
    # A function that reads the target by itself would see the elements that have been written so far.
    reads_by_itself(tape, expression, plain(target)) && return DECLINED
    x = lifted_expression(tape, Any[eltype(type_of(target)), expression], shape)
    return x === nothing ? DECLINED : writing(() -> x, tape, call, target)
end

root_memory(array) = array isa Array ? memory_of(array) : root_memory(parent(array))

"Whether a function or a `Ref` in `expression` can reach the memory of `target`."
function reads_by_itself(tape::Tape, expression, target)::Bool
    T = type_of(expression)
    if T <: Broadcasted
        for part in dotted_call(tape, expression)
            reads_by_itself(tape, part, target) && return true
        end
        return false
    end
    (T <: Union{Number,AbstractArray} || @lock(CODE_LOCK, is_closed_type(code_index(), T))) && return false
    for pair in reach_of(Any[expression]).objects
        (pair.first isa Array ? memory_of(pair.first) : pair.first) === root_memory(target) && return true
    end
    return false
end

"The array for `map(f, arrays...)`, given as `call` without `map`, and converted to any `dtype`; or `nothing`."
function mapped(tape::Tape, call::Vector{Any}, dtype::Union{Nothing,DataType}=nothing)
    are_whole(call[2:end]) && allequal(i -> size(plain(call[i])), 2:length(call)) && !isempty(plain(call[2])) || return nothing
    call[1] === identity && return traced(tape, call[2])
    return lifted(tape, shape_vector(plain(call[2]))) do path
        elements = Any[any_element(path, call[i]) for i in 2:length(call)]
        interpret(path, dtype === nothing ? pushfirst!(elements, call[1]) : Any[applied, dtype, application(path, call[1], elements)])
    end
end

add_rule((map,), Tuple{Any,Numbers,Vararg{Numbers}}) do tape, call
    if has_elementwise_rule(call[2:end]) && all(i -> call[i] isa Array && size(call[i]) == size(call[3]), 3:length(call))
        return call_with_rule(tape, Any[Each(call[2]), call[3:end]...])
    end
    x = mapped(tape, call[2:end])
    return x === nothing ? DECLINED : tracked_if_possible(tape, on_values(tape, call), x)
end

# Inside a captured loop, Base's own would count by a `while`, which cannot become a vector loop.

"Note that a loop works on an array of so many elements."
note_width(count) = nothing

add_rule((note_width,); serves=:staged) do path, call
    call[2] isa Int && (path.stage.widest = max(path.stage.widest, call[2]))
    return nothing
end

function staged_substitute(::typeof(copyto!), target::Numbers, expression::Broadcasted{Nothing})
    axes(target) == axes(expression) || throw(DimensionMismatch())
    note_width(length(target))
    fill_along!(target, Broadcast.preprocess(target, expression), reverse(axes(target)))
    return target
end

fill_along!(target, source, ::Tuple{}, index...) = (target[index...] = source[CartesianIndex(index)])

function fill_along!(target, source, ranges::Tuple, index...)
    for i in ranges[1]
        fill_along!(target, source, Base.tail(ranges), i, index...)
    end
end
