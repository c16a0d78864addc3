"""
    @diffrule f(a, b) a dy .* b

Define the gradient of `f` for its argument `a`. In the expression, `y` is the result of `f` and
`dy` is the gradient of that result; both are tuples if `f` returns several values. Broadcasting is
undone for it. Defining a rule again replaces it at once.

`f` then runs on plain arrays and numbers, so it may do anything but change its arguments. Annotate
arguments to choose among rules by their plain types. The rule for `xs...` returns a tuple.

The expression is traced if it can be: then it has derivatives of its own, and in its products zero
times anything is zero. Otherwise it is called on plain values.

If `f` is a primitive of the IR and no argument is annotated, this is its rule in both languages,
and must be written in primitives, with dots.

| For | Write |
|---|---|
| Some types only | `@diffrule f(x::Matrix{T}) where {T} x ...` |
| Any number of arguments | `@diffrule f(xs...) xs map(_ -> dy, xs)` |
| Several results | `dy[1]`, `y[2]`; the gradient of an unused result is zeros |
| Keywords | `@diffrule f(x; k=1) x k .* dy` |
| A struct | `@diffrule f(s::Layer) s (w=dy .* s.w,)` |
| An operator or a constructor | `@diffrule Base.:+(a::Point, b::Point) a dy`, `@diffrule Point(u, v) u dy.u` |

```julia-repl
julia> softplus(x::Float64) = log1p(exp(x));

julia> @diffrule softplus(x) x dy / (1 + exp(-x))

julia> grad(softplus, 0.0)[2]
(0.5,)
```

See also [`@nodiff`](@ref), [`check_grads`](@ref).
"""
macro diffrule(call, argument, gradient)
    return rule_definition(call, argument, gradient, __source__)
end

"""
    @nodiff f(a, b) b
    @nodiff f(a, b)

Declare that no gradient flows from `f` to its argument `b`, or to any. See [`@diffrule`](@ref).

```julia-repl
julia> noise(x) = 0.1x * rand();

julia> @nodiff noise(x)

julia> grad(x -> x + noise(x), 1.0)[2]
(1.0,)
```
"""
macro nodiff(call, argument)
    return rule_definition(call, argument, ZeroTangent(), __source__)
end

macro nodiff(call)
    rules = [rule_definition(call, position, ZeroTangent(), __source__) for position in eachindex(RuleHead(call).names)]
    return Expr(:block, rules...)
end

"The call that a rule starts with."
struct RuleHead
    f::Any
    names::Vector{Symbol}
    types::Vector{Any}
    has_rest::Bool
    keywords::Vector{Any}
    variables::Vector{Any}
end

function RuleHead(call)
    variables = Any[]
    while Meta.isexpr(call, :where)
        append!(variables, call.args[2:end])
        call = call.args[1]
    end
    Meta.isexpr(call, :call) || throw(ArgumentError("a rule starts with a call, not with `$call`"))
    Meta.isexpr(call.args[1], :(::)) &&
        throw(ArgumentError("a rule is for a named function; let `$call` call one that takes the object as an argument"))
    arguments = call.args[2:end]
    keywords = !isempty(arguments) && Meta.isexpr(arguments[1], :parameters) ? popfirst!(arguments).args : Any[]
    has_rest = !isempty(arguments) && Meta.isexpr(arguments[end], :...)
    has_rest && (arguments[end] = arguments[end].args[1])
    names, types = Symbol[], Any[]
    for argument in arguments
        name, type = !Meta.isexpr(argument, :(::)) ? (argument, Any) : length(argument.args) == 1 ? (:_, argument.args[1]) : argument.args
        name isa Symbol || throw(ArgumentError("`$argument` in `$call` is not a name with an optional type"))
        name in (:y, :dy) && throw(ArgumentError("`y` and `dy` name the result and its gradient; rename them in `$call`"))
        push!(names, name === :_ ? gensym() : name)
        push!(types, type)
    end
    return RuleHead(call.args[1], names, types, has_rest, keywords, variables)
end

@noinline is_primitive(f, count::Int) =
    any(p -> p.func === f && p.arity + length(p.params) == count, values(IR.PRIMITIVES))

"Call `rule`, a user's for the primitive `name`. It gets the IR's own values, on which few functions are defined."
function in_primitives(rule::Function, name::String, source::Source)
    try
        return rule()
    catch error
        error isa MethodError || rethrow()
        throw(ProgramError(:no_rule, "$name is a primitive, so its rule must be written in primitives, with dots, but it calls `$(error.f)`. " *
                                     "Add the dots, or annotate an argument to make it a rule for Julia alone.", source))
    end
end

function rule_definition(call, argument, gradient, line::LineNumberNode)
    head = RuleHead(call)
    position = argument isa Int ? argument : findfirst(==(argument), head.names)
    position === nothing && throw(ArgumentError("`$argument` is not an argument of `$call`"))
    body = Expr(:block, line, gradient)
    checked = :($in_primitives(() -> $body, $(string(head.f)), $(Source(string(line.file), line.line))))
    for_primitive = Primitives.primitive_rule(head.f, head.names, position, checked)
    definition = user_rule_definition(head, position, gradient isa ZeroTangent ? gradient : body, line)
    if all(==(Any), head.types) && !head.has_rest && isempty(head.keywords)
        definition = :($is_primitive($(head.f), $(length(head.names))) ? $for_primitive : $definition)
    end
    return esc(Expr(:block, definition, nothing))
end

"The method that chooses the rule by the types of the arguments, and returns it as a closure."
function user_rule_definition(head::RuleHead, position::Int, body, line::LineNumberNode)
    (; f, names, types, has_rest, keywords, variables), frontend = head, @__MODULE__
    spread(list, last) = has_rest ? Any[list[1:end-1]..., last(list[end])] : list
    types = spread(types, T -> :(Vararg{$T}))
    arguments = Expr(:tuple, Expr(:parameters, keywords...), :dy, :y, spread(names, x -> :($x...))...)
    place = has_rest && position == length(names) ? Rest{position} : Val{position}
    signature = :($frontend.user_rule(::Core.Typeof($f), ::$place, $((:(::$T) for T in types)...)) where {$(variables...)})
    return Expr(:function, signature, Expr(:block, line, body isa ZeroTangent ? body : Expr(:->, arguments, body)))
end
