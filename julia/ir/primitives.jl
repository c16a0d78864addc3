"An operation of the IR, and its rules. `tests/ir/export_primitives.jl` writes the declarations out for Python."
@kwdef mutable struct Primitive
    const name::Symbol
    "The Julia function that stands for it in rules."
    const func::Function
    const arity::Int
    const params::Vector{Pair{Symbol,Type}}
    "`(operand types, params) -> result type`"
    const infer::Function
    const traits::Traits
    "For an elementwise primitive, its value on one real element, and on a complex one."
    scalar::Union{Nothing,Function} = nothing
    complex_scalar::Union{Nothing,Function} = nothing
    "`(builder, batching) -> Traced`, unless it is `elementwise` or takes `leading_axes`"
    batch::Union{Nothing,Function} = nothing
    "`(builder, args, wanted, dy, params...) -> a Tangent for each operand`, in place of `@diffrule`s"
    gradients::Union{Nothing,Function} = nothing
    "`(builder, args, params...) -> Traced`: what the pass `expand` replaces it by"
    expand::Union{Nothing,Function} = nothing
    "`(builder, args, params...) -> Traced`: what the pass `finalise` replaces it by"
    finalise::Union{Nothing,Function} = nothing
    "`(used outputs, params...) -> Narrowed`, for the pass `prune`"
    narrow::Union{Nothing,Function} = nothing
end

const VARIADIC = -1
const PRIMITIVES = Dict{Symbol,Primitive}()
const ELEMENTWISE_NAMES = IdDict{Function,Symbol}()

traits(op::Symbol) = PRIMITIVES[op].traits
is_elementwise(op::Symbol) = traits(op).elementwise
is_indexing(statement::Statement) = traits(statement.op).indexes

"Whether a statement holds programs or calls out. It takes arrays and gives a tuple of them."
is_control(statement::Statement) = PRIMITIVES[statement.op].gradients !== nothing

"Whether the passes remove it, so that no executor sees it."
is_transient((; expand, finalise, narrow)::Primitive) = expand !== nothing || (finalise !== nothing && narrow === nothing)

function result_type(op::Symbol, operands::Vector{IRType}, params::Vector{Any})::IRType
    check_interrupt()  # every pass comes here for every statement
    primitive = PRIMITIVES[op]
    @expect primitive.arity in (VARIADIC, length(operands)) "$op has the wrong number of operands"
    return primitive.infer(operands, params)
end

function declare(name::Symbol, @nospecialize(func), arity::Int, params::Vector, @nospecialize(infer), given::Vector)
    traits = Traits()
    foreach(((trait, value),) -> setproperty!(traits, trait, value), given)
    return PRIMITIVES[name] = Primitive(; name, func, arity, params, infer, traits)
end

"Give the primitives `ops` their `batch` rule, or others among the fields of a `Primitive`."
function set_rules(ops::Symbol...; rules...)
    for op in ops, (field, rule) in rules
        setproperty!(PRIMITIVES[op], field, rule)
    end
end

"""
    @primitive name(operand::ArrayType, ..., param::Type, ...; trait, trait=value, ...) = result_type

Declare a primitive by its type rule and its [`Traits`](@ref). Arguments annotated `ArrayType` or
`TupleType` are operands, and the function `name` applies it to `Traced` values of those. In their
place, `operands...` takes any types as a vector. The other arguments are static parameters.

Python evaluates this same type rule for saved programs, so it keeps to the Julia that
`docs/internals/extending.md` lists.
"""
macro primitive(definition)
    call, body = definition.args
    name, arguments = call.args[1], call.args[2:end]
    flags = Meta.isexpr(get(arguments, 1, nothing), :parameters) ? popfirst!(arguments).args : []
    traits = [flag isa Symbol ? :($(QuoteNode(flag)) => true) : :($(QuoteNode(flag.args[1])) => $(flag.args[2])) for flag in flags]
    rest = Meta.isexpr(get(arguments, 1, nothing), :...) ? popfirst!(arguments).args[1] : nothing
    is_operand(argument) = argument.args[2] in (:ArrayType, :TupleType)
    operands, params = filter(is_operand, arguments), filter(!is_operand, arguments)
    names(list) = [argument.args[1] for argument in list]
    unpack(list, from) = [:(local $a = $from[$i]) for (i, a) in enumerate(list)]
    infer = :(function (_operands::Vector{$IRType}, _params::Vector{Any})
        $(rest === nothing ? nothing : :(local $rest = _operands))
        $(unpack(operands, :_operands)...)
        $(unpack(params, :_params)...)
        $body
    end)
    applier = :(Base.@__doc__ function $name($((:($x::$Traced) for x in names(operands))...), $(params...))
        return $apply($(QuoteNode(name)), $Traced[$(names(operands)...)], Any[$(names(params)...)])
    end)
    named = [:($(QuoteNode(param.args[1])) => $(param.args[2])) for param in params]
    func, arity = isempty(operands) ? emit : name, rest === nothing ? length(operands) : VARIADIC
    return esc(quote
        $(isempty(operands) ? nothing : applier)
        $declare($(QuoteNode(name)), $func, $arity, Any[$(named...)], $infer, Any[$(traits...)])
    end)
end

"""
    elementwise(name, func, arity; scalar=func, dtypes=Float, complex=false, result=identity, traits...)

Declare the elementwise primitive `name`, which is written `func.(...)` in rules and computed by
`scalar`. Operands broadcast, and share one dtype out of `dtypes`, from which `result` gives the
result's. With `condition`, the first operand is boolean instead. It takes complex operands too if
`complex` is `true`, or is a function that computes it for those.
"""
function elementwise(
    name::Symbol, @nospecialize(func), arity::Int;
    scalar=func, dtypes::Type=Float, complex=false, result=identity, condition::Bool=false, traits...,
)
    @nospecialize
    infer = ElementwiseType(name, dtypes, complex !== false, result, condition)
    primitive = declare(name, func, arity, Any[], infer, Any[:elementwise=>true, :keeps_zeros=>true, traits...])
    primitive.scalar, primitive.complex_scalar = scalar, complex isa Function ? complex : scalar
    ELEMENTWISE_NAMES[func] = name
    return nothing
end

struct ElementwiseType <: Function
    name::Symbol
    dtypes::Type
    takes_complex::Bool
    result::Union{DataType,Function}
    condition::Bool
end

takes(rule::ElementwiseType, dtype::DataType) = dtype <: rule.dtypes || (rule.takes_complex && dtype <: Complex)
result_dtype(rule::ElementwiseType, dtype::DataType)::DataType = rule.result isa Function ? rule.result(dtype) : rule.result

function (rule::ElementwiseType)(operands::Vector{IRType}, ::Vector{Any})
    model = last(operands)::ArrayType
    @expect takes(rule, model.dtype) "$(rule.name) is not defined on $model"
    shape = model.shape
    for (position, operand::ArrayType) in enumerate(operands)
        dtype = rule.condition && position == 1 ? Bool : model.dtype
        @expect operand.dtype === dtype "$(rule.name) mixes $operand and $model"
        @expect operand.device === model.device "$(rule.name) mixes devices: $operand and $model"
        shape = broadcast_shapes(shape, operand.shape)
    end
    rule.result === identity && return shape === model.shape ? model : with_shape(model, shape)
    return ArrayType(result_dtype(rule, model.dtype), shape, model.device)
end
