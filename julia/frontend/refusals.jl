# What cannot be traced is refused on the user's line, with the way out.

"Throw, and see to it that the trace fails even if the user's code catches this."
function refuse(message::String, source::Source=user_source())
    error, tape = ProgramError(:no_rule, message, source), current_tape()
    tape === nothing || tape.refusal !== nothing || (tape.refusal = error)
    throw(error)
end

refuse_foreign() = refuse(
    "A traced value is used outside the trace that made it: in another task, or in a function that has a rule " *
    "and does not take it as an argument. Pass it as an argument, and compute in the task that called the function.")

refuse_length() = refuse(
    "The trace has reached its limit of $(IR.MAX_TRACE_LENGTH[]) operations. Work on whole arrays instead of their elements.")

refuse_expired() = refuse(
    "A traced value that was stored during an earlier trace is used in this one, which cannot follow its gradient. " *
    "Return it from the function that computes it.")

@nospecializeinfer refuse_type(@nospecialize(T)) = refuse(
    "The Julia front end cannot trace a $T. Use real numbers and arrays of Float64, Float32, integers or booleans, indexed from 1.")

refuse_field(T::DataType, i::Int) = refuse(
    "The field `$(fieldname(T, i))::$(fieldtype(T, i))` of $(nameof(T)) cannot hold a traced value. " *
    "Give the struct a type parameter, as in `struct $(nameof(T)){A}; $(fieldname(T, i))::A; end`.")

refuse_bound(T::DataType) = refuse(
    "The type parameters of $T do not admit traced values. Bound each type parameter by `Real` or `AbstractArray`, or not at all.")

"Leave the program so far, and the statement that computed `x`, in `DEBUG_STATE`."
@nospecializeinfer function remember_escape(@nospecialize(x))
    node = node_of(first(flatten(x, v -> v isa Tracer)[1]))
    is_live(node) || return
    (; statements) = (node.tape::Tape).builder
    IR.DEBUG_STATE[] = (; program=Program(copy(statements), node.id, node.type), statement=statements[node.id])
    return
end

"Refuse to turn `x` into a plain `target`, unless it is a constant."
@nospecializeinfer function check_escape(@nospecialize(x), target::String)
    is_live(node_of(x)) || return
    remember_escape(x)
    frame = user_frame(backtrace())
    refuse("A traced value is converted to $target, which would drop its gradient. To write it into an array, make that with " *
           "`similar(x)` or `zeros(eltype(x), n)`. To keep it in a struct, give the field a type parameter. To print a " *
           "number, pass it through `PyJDiff.stop_gradient`. To pass it to code " *
           "that needs plain numbers, such as a ccall, give the function a rule" * rule_hint(frame), source_of(frame))
end

"The end of a sentence, with a rule for the function that runs in `frame` if its arguments are known."
function rule_hint(frame::Union{Nothing,StackTraces.StackFrame})
    instance = frame === nothing ? nothing : frame.linfo isa Core.CodeInstance ? frame.linfo.def : frame.linfo
    if instance isa Core.MethodInstance && instance.specTypes isa DataType && !startswith(String(frame.func), '#')
        types = collect(Any, instance.specTypes.parameters)[2:end]
        position = findfirst(T -> T isa Type && T <: Tracer, types)
        if position !== nothing && all(T -> T isa Type, types)
            return ". " * IR.missing_rule_text(String(frame.func), String[plain_type_text(T) for T in types], position)
        end
    end
    return " with @diffrule."
end

@nospecializeinfer plain_type_text(@nospecialize(T)) =
    string(T <: TracedArray && isconcretetype(T) ? Array{plain_type(eltype(T)),ndims(T)} : plain_type(T))

@nospecializeinfer function without_tracers(@nospecialize(x))
    leaves, tree = flatten(x, v -> v isa Tracer)
    return assemble(tree, Any[plain(leaf) for leaf in leaves])
end

const RESIZERS = (resize!, push!, pushfirst!, pop!, popfirst!, append!, prepend!, insert!, deleteat!, splice!, empty!)

"Refuse in place of `error` if it arose only because a value is traced."
@nospecializeinfer function explain_escape(@nospecialize(error), stack::Vector)
    if error isa TypeError && error.got isa Tracer && plain(error.got) isa error.expected
        remember_escape(error.got)
        refuse("A traced value is asserted to be a $(error.expected). Assert `Real` or `AbstractArray`, use a type parameter, " *
               "or give the function a rule with @diffrule.", source_of(user_frame(stack)))
    end
    error isa MethodError && error.args isa Tuple || return
    f, args = error.f === Core.kwcall ? (error.args[2], error.args[3:end]) : (error.f, error.args)
    position = findfirst(arg -> !(arg isa Union{Complex,AbstractArray{<:Complex}}) && holds_tracers(arg), args)
    position === nothing && return
    f in RESIZERS && args[1] isa TracedArray &&
        refuse("A traced array cannot change its length. Concatenate, as in `[x; v]`, or work on `collect(x)`.", source_of(user_frame(stack)))
    plain_args = without_tracers(args)
    invokelatest(applicable, f, plain_args...) || return
    remember_escape(args[position])
    way_out = has_rule(f, Any[plain_args...]) ? "The method is newer than the function's rules: define one of them again." :
              "No method takes traced values. Annotate arguments as `AbstractArray` or `Real`, give fields a type parameter, or define the rule."
    refuse(IR.missing_rule_text(function_name(f), String[string(typeof(a)) for a in plain_args], position, way_out), source_of(user_frame(stack)))
end

@nospecializeinfer function_name(@nospecialize(f)) = f isa Union{Function,DataType,UnionAll} ? String(nameof(f)) : "(::$(nameof(typeof(f))))"
