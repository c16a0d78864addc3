# Where Julia calls LAPACK, its own result is kept, and the derivatives come from a model: the same function, written in primitives.

"`f(args...)`, which has no gradient. A replayed program calls Julia for it, if it needs the result."
by_julia(f, args...) = f(args...)

function user_rule end
user_rule(::typeof(by_julia), position, arguments...) = ZeroTangent()

add_rule((context, call) -> context isa Path ? cannot_stage() : call_with_rule(context, call), (by_julia,); serves=:both)

"The new array `value`, from `as_model`, with the derivatives of `y`."
with_derivatives(value, y) = value

add_rule((with_derivatives,)) do tape, (_, value, y)
    stored = value isa Union{Triangular,SelfAdjoint} ? parent(value) : value
    is_trackable(typeof(stored)) || refuse("The result is a $(typeof(value)), which cannot hold all of its derivative. Pass a `Matrix`.")
    x = traced(tape, y)
    tracked(tape, stored, eltype(stored) <: Real && IR.is_complex(x) ? real.(x) : x)
    return value
end

"The array `value`, from `by_julia`, with the derivatives of `y`."
following(value, y) = value .+ (y .- stop_gradient(y))

cannot_differentiate(reason::String) = throw(ArgumentError(reason))

add_rule((context, call) -> context isa Path ? cannot_stage() : refuse(call[2]::String), (cannot_differentiate,); serves=:all)

"The parts of the factorisation `op` of `a`, from the executor."
factors_of(op::Symbol, a, params...) = error("only a trace calls this")

add_rule((factors_of,); serves=:all) do context, call
    context isa Path && cannot_stage()
    op, params = call[2]::Symbol, call[4:end]
    parts(y::Traced) = y.type isa TupleType ? IR.elements_of(y) : [y]
    nodes = computed((builder, xs) -> parts(emit(builder, op, xs, params)), [node_of(call[3])])
    return tuple_of(context, Any[value_of(node, false) for node in nodes])
end

# Derivatives through the packed factors of LU and QR are costly, and at some matrices there are none.
# So solves and determinants go back to the matrix, and then the statements for the factors are dead code.

"The node of all of `array`, if nothing has been written into it since that was made."
function unchanged_node(tape::Tape, array)
    storage = array isa Matrix && stored_count(array) == stored_count(memory_of(array)) ? storage_of(tape.session, memory_of(array)) : nothing
    return storage !== nothing && isempty(storage.cells) ? storage.node : nothing
end

"Note that `factors` and their `companion` are those of `a`."
note_origin(factors, companion, a) = nothing

add_rule((note_origin,)) do tape, (_, factors, companion, a)
    node = unchanged_node(tape, factors)
    node === nothing || (tape.session.origins[node] = node_of(a) => companion)
    return nothing
end

"The matrix that `factors` and their `companion` are known to be those of, or `nothing`."
origin(factors, companion) = nothing

add_rule((origin,); serves=:both) do context, (_, factors, companion)
    node = context isa Tape ? unchanged_node(context, factors) : nothing
    known = node === nothing ? nothing : get(context.session.origins, node, nothing)
    return known !== nothing && known.second === companion && known.first.type.shape == shape_vector(factors) ? value_of(known.first, false) : nothing
end
