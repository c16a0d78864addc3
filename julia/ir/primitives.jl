"An operation of the IR."
struct Primitive
    name::Symbol
    "The Julia function that stands for it in rules."
    func::Function
    arity::Int
    param_types::Vector{Type}
    "`(operand types, params) -> result type`"
    infer::Function
    "For an elementwise primitive, its value on one element; otherwise `nothing`."
    scalar::Union{Nothing,Function}
end

const VARIADIC = -1
const PRIMITIVES = Dict{Symbol,Primitive}()
const ELEMENTWISE_NAMES = IdDict{Function,Symbol}()

"The elementwise primitives that take complex operands too, with their `scalar` for those."
const COMPLEX_SCALARS = Dict{Symbol,Function}()

is_elementwise(op::Symbol) = op === :cast || (op !== :input && PRIMITIVES[op].scalar !== nothing)

function result_type(op::Symbol, operands::Vector{IRType}, params::Vector{Any})::IRType
    check_interrupt()  # every pass comes here for every statement
    primitive = PRIMITIVES[op]
    @expect primitive.arity in (VARIADIC, length(operands)) "$op has the wrong number of operands"
    return primitive.infer(operands, params)
end

"""
    @primitive name(operand::ArrayType, ..., param::Type, ...) = result_type

Declare a primitive by its type rule, and define `name`, which applies it to `Traced` values.
Arguments annotated `ArrayType` or `TupleType` are operands; the rest are static parameters.
"""
macro primitive(definition)
    call, body = definition.args
    name, arguments = call.args[1], call.args[2:end]
    is_operand(argument) = argument.args[2] in (:ArrayType, :TupleType)
    operands, params = filter(is_operand, arguments), filter(!is_operand, arguments)
    names(list) = [argument.args[1] for argument in list]
    unpack(list, from) = [:(local $a = $from[$i]) for (i, a) in enumerate(list)]
    return esc(quote
        Base.@__doc__ function $name($((:($x::Traced) for x in names(operands))...), $(params...))
            return apply($(QuoteNode(name)), Traced[$(names(operands)...)], Any[$(names(params)...)])
        end
        PRIMITIVES[$(QuoteNode(name))] = Primitive(
            $(QuoteNode(name)), $name, $(length(operands)), Type[$((p.args[2] for p in params)...)],
            function (_operands::Vector{IRType}, _params::Vector{Any})
                $(unpack(operands, :_operands)...)
                $(unpack(params, :_params)...)
                $body
            end, nothing)
    end)
end

"""
    elementwise(name, func, arity; scalar=func, dtypes=Float, result=nothing)

Declare the elementwise primitive `name`, which is written `func.(...)` in rules and computed by
`scalar`. Operands broadcast, and share one dtype out of `dtypes`, which is also the result's
unless `result` names another, or is a function that gives it. With `condition`, the first operand
is boolean instead.
"""
function elementwise(
    name::Symbol, func::Function, arity::Int;
    scalar::Function=func, dtypes::Type=Float, result=nothing, condition::Bool=false,
)
    infer = ElementwiseType(name, dtypes, result, condition)
    PRIMITIVES[name] = Primitive(name, func, arity, Type[], infer, scalar)
    ELEMENTWISE_NAMES[func] = name
    return nothing
end

struct ElementwiseType <: Function
    name::Symbol
    dtypes::Type
    result::Union{Nothing,DataType,Function}
    condition::Bool
end

function (rule::ElementwiseType)(operands::Vector{IRType}, ::Vector{Any})
    model = last(operands)::ArrayType
    is_defined = model.dtype <: rule.dtypes || (model.dtype <: Complex && haskey(COMPLEX_SCALARS, rule.name))
    @expect is_defined "$(rule.name) is not defined on $model"
    shape = model.shape
    for (position, operand::ArrayType) in enumerate(operands)
        dtype = rule.condition && position == 1 ? Bool : model.dtype
        @expect operand.dtype === dtype "$(rule.name) mixes $operand and $model"
        @expect operand.device === model.device "$(rule.name) mixes devices: $operand and $model"
        shape = broadcast_shapes(shape, operand.shape)
    end
    rule.result === nothing && shape === model.shape && return model
    result = rule.result isa Function ? rule.result(model.dtype) : something(rule.result, model.dtype)
    return ArrayType(result::DataType, shape, model.device)
end
