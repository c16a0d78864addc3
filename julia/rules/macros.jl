"""
    gradient_rule(f, Val(position), dy, y, arguments...)

The gradient of `y = f(arguments...)` for the argument at `position`, given the gradient `dy`
of `y`. `@diffrule` and `@nodiff` add its methods.
"""
gradient_rule(f, position, dy, y, arguments...) = NoRule()

struct NoRule end

"""
    @diffrule f(a, b) a dy .* b

Define the gradient of `f` for its argument `a`. In the expression, `y` is the result of `f` and
`dy` is the gradient of that result. It is written in primitives, so it can be differentiated in
turn. Broadcasting is undone for it, and in its products zero times anything is zero.
"""
macro diffrule(call, argument, gradient)
    return rule_method(call, argument, gradient, __source__)
end

"""
    @nodiff f(a, b) b

Declare that no gradient flows from `f` to its argument `b`.
"""
macro nodiff(call, argument)
    return rule_method(call, argument, ZeroTangent(), __source__)
end

function rule_method(call, argument, gradient, line::LineNumberNode)
    Meta.isexpr(call, :call) || throw(ArgumentError("a rule starts with a call, not with `$call`"))
    f, arguments = call.args[1], call.args[2:end]
    names = [Meta.isexpr(a, :(::)) ? a.args[1] : a for a in arguments]
    position = findfirst(==(argument), names)
    position === nothing && throw(ArgumentError("`$argument` is not an argument of `$call`"))
    if :y in names || :dy in names
        throw(ArgumentError("`y` and `dy` name the result and its gradient; rename them in `$call`"))
    end
    rule = :($(@__MODULE__).gradient_rule)
    signature = :($rule(::typeof($f), ::Val{$position}, dy, y, $(arguments...)))
    return esc(Expr(:function, signature, Expr(:block, line, gradient)))
end
