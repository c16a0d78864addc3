# Primitives that give a program its structure: literals, tuples, guards and sub-programs.

function declare(name::Symbol, func::Function, infer::Function, arity::Int, param_types::Type...)
    PRIMITIVES[name] = Primitive(name, func, arity, Type[param_types...], infer, nothing)
end

declare(:literal, literal, (_, params) -> ArrayType(params[1]::DataType, Int[]), 0, DataType, Real)

make_tuple(builder::Builder, elements::Vector{Traced}) = emit(builder, :tuple, elements)
declare(:tuple, make_tuple, (elements, _) -> TupleType(elements), VARIADIC)

@primitive getindex(t::TupleType, index::Int) = begin
    @expect 0 <= index < length(t.elements) "$t has no element $index"
    t.elements[index+1]
end
@diffrule getindex(t, index) t TupleTangent(index => dy)

# `identity(x)` marks where a nested transform's input begins. It is dropped before anything else.
declare(:identity, identity, (operands, _) -> only(operands), 1)

@primitive stop_gradient(x::ArrayType) = x
@nodiff stop_gradient(x) x

"`x`, whose `value` is at hand. Unless something else needs it, `x` is differentiated but not computed."
@primitive known(x::ArrayType, value::ArrayType) = (@expect x == value "a $x is not known as a $value"; x)
@diffrule known(x, value) x dy
@nodiff known(x, value) value

"Stop the program unless `x` equals `expected`, the value for which the program was traced."
@primitive guard(x::ArrayType, expected::ArrayType) = begin
    @expect x == expected "a guard compares $x with $expected"
    TupleType(IRType[])
end

function check_inputs(program::Program, operands::Vector{IRType})
    @expect operands == input_types(program) "a sub-program is applied to the wrong types"
end

# `call(inputs...; program)` is the output of `program`.
function call_type(operands::Vector{IRType}, params::Vector{Any})
    program = params[1]::Program
    check_inputs(program, operands)
    return program.output_type
end
declare(:call, inline!, call_type, VARIADIC, Program)

# `pullback(cotangent, inputs...; program, count)` holds the gradients of the first `count` inputs.
function pullback! end
function pullback_type(operands::Vector{IRType}, params::Vector{Any})
    program, count = params[1]::Program, params[2]::Int
    @expect 0 <= count < length(operands) "a pullback has too few inputs"
    @expect operands[1] == program.output_type "the cotangent is not a $(program.output_type)"
    check_inputs(program, operands[2:end])
    return TupleType(operands[2:count+1])
end
declare(:pullback, pullback!, pullback_type, VARIADIC, Program, Int)

# `batch(inputs...; program, count, size)` runs `program` along the first axis of `count` inputs.
function batch! end
function batch_type(operands::Vector{IRType}, params::Vector{Any})
    program, count, size = params[1]::Program, params[2]::Int, params[3]::Int
    expected = IRType[i <= count ? batched_type(t, size) : t for (i, t) in enumerate(input_types(program))]
    @expect size >= 0 && 0 <= count <= length(operands) && operands == expected "a batch has the wrong types"
    return batched_type(program.output_type, size)
end
declare(:batch, batch!, batch_type, VARIADIC, Program, Int, Int)
