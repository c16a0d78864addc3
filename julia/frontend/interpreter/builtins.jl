# Julia's built-in functions on shadows. Each is written once, for a `Tape` and for a `Path` of a captured loop.

"By function, `(context, args) -> value`, or a `Frame` if it calls another."
const BUILTINS = IdDict{Any,Function}()

builtin(apply::Function, functions...) = foreach(f -> BUILTINS[f] = apply, functions)

"These read nothing but their arguments, and change nothing."
const PURE_BUILTINS = IdSet{Any}([
    <:, Core.apply_type, fieldtype, Core.svec, Core._svec_ref, Core._svec_len, Core._typevar, Core._compute_sparams, Core.get_binding_type,
    Core._expr, isdefinedglobal,
])

function call_builtin(context::Context, call::Vector{Any})
    f, args = call[1], call[2:end]
    f isa Core.IntrinsicFunction && return call_intrinsic(context, f, args)
    apply = get(BUILTINS, f, nothing)
    apply === nothing || return apply(context, args)
    if f in PURE_BUILTINS
        map!(x -> decided(context, x), args, args)
    else
        context isa Path && cannot_stage()
        f === Core.finalizer || release!(context, args, "is passed to `$(nameof(f))`")
    end
    return f(plain_values(args)...)
end

"Make the call on plain values, which throws Julia's own error."
fail_like(context::Context, f, args::Vector{Any}) = context isa Path ? throw(Throws()) : f(plain_values(args)...)

builtin((context, args) -> tuple_of(context, args), tuple)
builtin((context, args) -> type_of(only(args)), typeof)
builtin((context, args) -> args[1] isa Shadow ? fieldcount(type_of(args[1])) : nfields(args[1]), nfields)
builtin((context, args) -> args[1] isa Shadow ? type_of(args[1]) <: args[2] : isa(args...), isa)
builtin((context, args) -> args[2], Core.compilerbarrier)
builtin((context, args) -> nothing, Core.donotdelete)
builtin((context, args) -> matching_method(Tuple{Any[dispatch_type(x) for x in args]...}) !== nothing, applicable)

builtin(typeassert) do context, args
    return (args[1] isa Shadow ? type_of(args[1]) <: args[2] : isa(args...)) ? args[1] : fail_like(context, typeassert, args)
end

builtin(Core.sizeof) do context, args
    x = args[1]
    return x isa Derived ? derived(context, Core.sizeof(x.value), x.sources) : Core.sizeof(x isa Shadow ? type_of(x) : x)
end

builtin(throw) do context, args
    context isa Path && throw(Throws())
    context.session.thrown, context.session.thrown_from = args[1], Source[]
    throw(plain(args[1]))
end

builtin((context, args) -> fail_like(context, Core.throw_methoderror, args), Core.throw_methoderror)

builtin(Core.current_scope) do context, _
    scope = tape_of(context).session.scope
    return scope === nothing ? Core.current_scope() : scope
end

const CHOICE, BOTH = Form((c, a, b) -> ifelse.(c, a, b), Any), INTRINSIC_FORMS[Core.Intrinsics.and_int]

builtin(Core.ifelse) do context, args
    condition, a, b = args
    condition isa Shadow || return Core.ifelse(args...)
    a === b && return a
    if is_dtype(type_of(a)) && type_of(a) === type_of(b) && !any(x -> x isa Derived, args)
        return compute(context, CHOICE, args, context isa Tape ? Core.ifelse(plain_values(args)...) : UNSET)
    end
    return context isa Tape ? Core.ifelse(decided(context, condition), a, b) : dispatch(context, Any[branching, condition, a, b])
end

branching(condition::Bool, a, b) = condition ? a : b

function identical(context::Context, a, b)
    (a === b || !(a isa Shadow || b isa Shadow)) && return a === b
    T = type_of(a)
    T === type_of(b) || return false
    (a isa Derived || b isa Derived) && return decided(context, a) === decided(context, b)
    if T <: Real && is_dtype(T)
        form = INTRINSIC_FORMS[T <: Float ? Core.Intrinsics.fpiseq : Core.Intrinsics.eq_int]
        return compute(context, form, Any[a, b], plain(a) === plain(b))
    end
    context isa Path && T <: Memory && return same_memory(context, a, b)
    parts, others = context isa Path ? (parts_of(context, a), parts_of(context, b)) : (all_fields(context, a), all_fields(context, b))
    verdict = true
    for i in eachindex(parts)
        same = identical(context, parts[i], others[i])
        same === false && return false
        verdict = verdict === true ? same : same === true ? verdict : compute(context, BOTH, Any[verdict, same], plain(verdict) === plain(same) === true)
    end
    return verdict
end

builtin((context, args) -> identical(context, args[1], args[2]), ===)

# Fields and globals

"The position of the field `name` of `x`, or 0."
function field_position(context::Context, x, name)::Int
    T = type_of(x)
    name = decided(context, name)
    return name isa Symbol ? Base.fieldindex(T, name, false) : name isa Int && 1 <= name <= fieldcount(T) ? name : 0
end

builtin(getfield) do context, args
    x = args[1]
    x isa Module && return read_global(context, GlobalRef(x, args[2]))
    context isa Path && args[2] isa Shadow && type_of(x) <: Tuple && return selected(context, all_fields(context, x), args[2])
    position = field_position(context, x, args[2])
    value = position == 0 ? UNSET : field(context, x, position)
    return value === UNSET ? fail_like(context, getfield, args) : value
end

builtin(isdefined) do context, args
    args[1] isa Module && return isdefined(args...)
    position = field_position(context, args[1], args[2])
    return position != 0 && (type_of(args[1]) <: ComplexFloat || field(context, args[1], position) !== UNSET)
end

builtin(setfield!) do context, args
    x, value = args[1], args[3]
    T, position = type_of(x), field_position(context, x, args[2])
    position != 0 && ismutabletype(T) && !isconst(T, position) && dispatch_type(value) <: fieldtype(T, position) || return fail_like(context, setfield!, args)
    set_field!(context, x, position, value)
    return value
end

builtin((context, args) -> read_global(context, GlobalRef(args[1], args[2])), getglobal)
builtin((context, args) -> write_global!(context, GlobalRef(args[1], args[2]), args[3]), setglobal!)

# Memory. Atomic memory holds no shadows.

is_plain_place(place) = !(place isa Shadow) && !(place isa Union{Memory,MemoryRef})

builtin(Core.memorynew) do context, args
    return context isa Path ? allocate!(context, args[1], args[2]) : Core.memorynew(args[1], decided(context, args[2]))
end

builtin(Core.memoryrefnew) do context, args
    context isa Path && has_shadow(args) && return place_in(context, args[1], get(args, 2, 1))
    return length(args) == 1 ? Core.memoryrefnew(args[1]) : Core.memoryrefnew(args[1], decided(context, args[2]), args[3])
end

builtin((context, args) -> args[1] isa Aggregate ? args[1].fields[1] : Core.memoryrefoffset(args[1]), Core.memoryrefoffset)

"The memory of `place`, and the position in it."
memory_and_position(place) = place isa Aggregate ? Pair{Any,Any}(place.fields[2], place.fields[1]) : Pair{Any,Any}(getfield(place, :mem), position_of(place))

function on_atomic_memory(context::Context, f, args::Vector{Any})
    context isa Path && cannot_stage()
    release!(context, args[2:end], "is stored in atomic memory")
    return f(plain_values(args)...)
end

builtin(Core.memoryrefget) do context, args
    is_plain_place(args[1]) && return on_atomic_memory(context, Core.memoryrefget, args)
    at = memory_and_position(args[1])
    value = element(context, at.first, at.second)
    return value === UNSET ? throw(UndefRefError()) : value
end

builtin(Core.memoryref_isassigned) do context, args
    context isa Tape && return Core.memoryref_isassigned(args...)
    at = memory_and_position(args[1])
    return isbitstype(type_of(at.first).parameters[2]) || element(context, at.first, at.second) !== UNSET
end

builtin(Core.memoryrefset!) do context, args
    is_plain_place(args[1]) && return on_atomic_memory(context, Core.memoryrefset!, args)
    at = memory_and_position(args[1])
    dispatch_type(args[2]) <: type_of(at.first).parameters[2] || return fail_like(context, Core.memoryrefset!, args)
    set_element!(context, at.first, at.second, args[2])
    return args[2]
end

# Calls

"The items that `x...` passes."
function splatted(context::Context, x)::Vector{Any}
    type_of(x) <: Union{Tuple,NamedTuple} && return all_fields(context, x)
    x isa Core.SimpleVector && return collect(Any, x)
    x isa Array && context isa Tape && return elements_in(context, x)
    items, next = Any[], interpret(context, Any[iterate, x])
    while next !== nothing
        push!(items, field(context, next, 1))
        next = interpret(context, Any[iterate, x, field(context, next, 2)])
    end
    return items
end

builtin(Core._apply_iterate) do context, args
    call = args[2:2]
    for i in 3:length(args)
        append!(call, splatted(context, args[i]))
    end
    return dispatch(context, call)
end

builtin(Core.invokelatest) do context, args
    return context isa Tape ? invokelatest(dispatch, context, args) : dispatch(context, args)
end

builtin((context, args) -> dispatch(context, args[2:end]), Core.invoke_in_world, Core._call_in_world_total)

builtin(invoke) do context, args
    call = deleteat!(copy(args), 2)
    target = invoked_target(call, args[2])
    return target.body === nothing ? dispatch(context, call) : Frame(context, target, call)
end
