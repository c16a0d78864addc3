# Writing new code, an instruction at a time.

mutable struct Writer
    const code::Code
    "The open blocks, outermost first."
    const blocks::Vector{Instructions}
    source::Source
end

function Writer(inputs::Vector{IRType}, outputs::Vector{IRType}, locals::Vector{IRType}=IRType[], dtypes::Vector{DataType}=DataType[])
    code = Code(inputs, outputs, copy(locals), copy(dtypes), Instruction[])
    return Writer(code, Instructions[code.body], NO_SOURCE)
end

const NO_BLOCKS = Instructions[]

new_value!(w::Writer, dtype::DataType) = length(push!(w.code.dtypes, dtype))
new_local!(w::Writer, type::ArrayType) = (push!(w.code.locals, type); array_count(w.code))
new_variable!(w::Writer, dtype::DataType) = new_local!(w, ArrayType(dtype, Int[]))
dtype_at(w::Writer, value::Int) = w.code.dtypes[value]

function add!(w::Writer, op::Symbol, result::Int, args::Ints, array::Int=0, @nospecialize(param=nothing), blocks=NO_BLOCKS)
    push!(last(w.blocks), Instruction(op, result, args, array, param, blocks, w.source))
    return result
end

"The instructions that `f()` adds."
function block!(@nospecialize(f), w::Writer)
    push!(w.blocks, Instruction[])
    f()
    return pop!(w.blocks)
end

compute!(w::Writer, op::Symbol, dtype::DataType, args::Int...) = add!(w, op, new_value!(w, dtype), Int[args...])
load!(w::Writer, array::Int, index::Ints=Int[]) = add!(w, :load, new_value!(w, array_type(w.code, array).dtype), index, array)
write!(w::Writer, op::Symbol, array::Int, value::Int, index::Ints=Int[]) = add!(w, op, 0, [value; index], array)
literal!(w::Writer, @nospecialize(number::Real)) = add!(w, :literal, new_value!(w, typeof(number)), Int[], 0, number)
zero!(w::Writer, dtype::DataType) = dtype <: Complex ? compute!(w, :cast, dtype, literal!(w, 0.0)) : literal!(w, zero(dtype))
sum!(w::Writer, a::Int, b::Int) = a == 0 ? b : b == 0 ? a : compute!(w, :add, dtype_at(w, a), a, b)

"Add `f(index)` for each element of an array of this `type`."
function for_elements!(@nospecialize(f), w::Writer, type::ArrayType)
    count, counter = literal!(w, prod(type.shape)), new_value!(w, Int64)
    add!(w, :each, counter, [count], 0, nothing, [block!(() -> f([counter]), w)])
end

"Store or accumulate all of one array into another."
transfer!(w::Writer, op::Symbol, to::Int, from::Int) =
    for_elements!(index -> write!(w, op, to, load!(w, from, index), index), w, array_type(w.code, to))

"A program on single numbers, as instructions. `input_at(position)` is asked only for the inputs that it reads."
function inline!(@nospecialize(input_at), w::Writer, program::Program)
    values, inputs = zeros(Int, length(program.statements)), input_ids(program)
    function value(id::Int)::Int
        values[id] == 0 || return values[id]
        (; op, args, params, type) = program.statements[id]
        op === :input && return values[id] = input_at(findfirst(==(id), inputs)::Int)
        op === :literal && return values[id] = literal!(w, params[2])
        (op === :stop_gradient || is_elementwise(op)) && isempty(type.shape) ||
            throw(ProgramError(:no_rule, "A rule that uses $op cannot run in a compiled loop.", w.source))
        operands = Int[value(arg) for arg in args]
        return values[id] = add!(w, op, new_value!(w, type.dtype), operands)
    end
    return value(program.output)
end
