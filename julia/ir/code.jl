# The code of a `nest`: loops and branches over single numbers and flat arrays. `docs/internals/ir.md` lists
# its instructions. Values and arrays are numbered from 1, and in JSON from 0.

"In place of an array: the stack on which a forward sweep leaves what its reverse sweep needs."
const STACK = 0

"""
`op` on the values `args`, which were defined earlier in this block or in one around it. `result` and
`array` are 0 where it has none. `param` is a literal's number, a check's, or a `Call`.
"""
mutable struct Instruction
    const op::Symbol
    const result::Int
    const args::Ints
    const array::Int
    const param::Any
    const blocks::Vector{Vector{Instruction}}
    const source::Source
end

const Instructions = Vector{Instruction}

"A program, and the whole arrays that are its inputs and then its outputs."
struct Call
    program::Program
    arrays::Ints
end

"Its arrays are the inputs, which it never writes, and then the outputs and the locals, which start as zeros."
mutable struct Code
    const inputs::Vector{IRType}
    const outputs::Vector{IRType}
    const locals::Vector{IRType}
    "Of each value."
    const dtypes::Vector{DataType}
    const body::Instructions
end

array_count(code::Code) = length(code.inputs) + length(code.outputs) + length(code.locals)
is_input(code::Code, array::Int) = 0 < array <= length(code.inputs)
is_local(code::Code, array::Int) = array > length(code.inputs) + length(code.outputs)

function array_type(code::Code, array::Int)::ArrayType
    is_input(code, array) && return code.inputs[array]
    array -= length(code.inputs)
    return array <= length(code.outputs) ? code.outputs[array] : code.locals[array-length(code.outputs)]
end

is_loop((; op)::Instruction) = op === :for || op === :steps || op === :each
is_write((; op)::Instruction) = op === :store || op === :accumulate
"The values that say where a load or a write is: none for a number, and otherwise one."
index_of(instruction::Instruction) = is_write(instruction) ? instruction.args[2:end] : instruction.args
call_inputs(call::Call) = call.arrays[1:length(input_ids(call.program))]
call_outputs(call::Call) = call.arrays[length(input_ids(call.program))+1:end]

"The instructions at any depth, each before those that it holds."
function flattened(block::Instructions, found::Instructions=Instruction[])
    for instruction in block
        push!(found, instruction)
        foreach(inner -> flattened(inner, found), instruction.blocks)
    end
    return found
end

uses_stack(block::Instructions) =
    any(i -> i.op === :reserve || i.op === :release || (i.array == STACK && (i.op === :load || is_write(i))), flattened(block))

"The instruction that defines each value."
definitions(code::Code) = Dict{Int,Instruction}(i.result => i for i in flattened(code.body) if i.result != 0)

function same_code(a::Code, b::Code)
    a === b && return true
    a.inputs == b.inputs && a.outputs == b.outputs && a.locals == b.locals && a.dtypes == b.dtypes || return false
    first, second = flattened(a.body), flattened(b.body)
    return length(first) == length(second) && all(i -> same_instruction(first[i], second[i]), eachindex(first))
end

function same_instruction(a::Instruction, b::Instruction)
    a.op === b.op && a.result == b.result && a.args == b.args && a.array == b.array || return false
    all(i -> length(a.blocks[i]) == length(b.blocks[i]), eachindex(a.blocks)) || return false
    x, y = a.param, b.param
    return x isa Call && y isa Call ? x.arrays == y.arrays && same_program(x.program, y.program) : x === y
end

"How many slots of the stack, of eight bytes each, a value takes."
slot_count(dtype::DataType) = dtype === ComplexF64 ? 2 : 1

"`code`, if each instruction reads only values in scope, and has the operands that it needs."
function check_code(code::Code)
    @expect all(type -> type isa ArrayType, [code.inputs; code.outputs; code.locals]) "a nest takes only arrays"
    @expect count(i -> i.op === :steps, flattened(code.body)) == count(i -> i.op === :steps, code.body) <= 1 "steps is not outermost"
    check_block(code, code.body, zeros(UInt8, length(code.dtypes)))
    return code
end

const UNDEFINED, IN_SCOPE, OUT_OF_SCOPE = 0x00, 0x01, 0x02

function check_block(code::Code, block::Instructions, states::Vector{UInt8})::Nothing
    for instruction in block
        (; op, result, args) = instruction
        @expect all(id -> get(states, id, UNDEFINED) == IN_SCOPE, args) "$op reads a value that is not in scope"
        @expect result == 0 || get(states, result, IN_SCOPE) == UNDEFINED "$op defines no new value"
        @expect fits(code, instruction, code.dtypes[args], result == 0 ? Nothing : code.dtypes[result]) "$op is malformed"
        result == 0 || (states[result] = IN_SCOPE)
        foreach(inner -> check_block(code, inner, states), instruction.blocks)
        is_loop(instruction) && (states[result] = OUT_OF_SCOPE)
    end
    foreach(instruction -> instruction.result == 0 || (states[instruction.result] = OUT_OF_SCOPE), block)
end

function fits(code::Code, instruction::Instruction, operands::Vector{DataType}, result::DataType)::Bool
    (; op, array, param, blocks) = instruction
    0 <= array <= array_count(code) && length(blocks) == (op === :if ? 2 : is_loop(instruction) ? 1 : 0) || return false
    if op === :load || is_write(instruction)
        op === :load || (result === Nothing && !isempty(operands) && !is_input(code, array)) || return false
        dtype, index = op === :load ? (result, operands) : (operands[1], operands[2:end])
        array == STACK && return dtype !== Nothing && index == [Int64]
        return dtype === array_type(code, array).dtype && (isempty(index) || index == [Int64])
    elseif is_loop(instruction)
        can_stop = array == 0 || (op !== :each && array_type(code, array) == ArrayType(Bool, Int[]))
        return can_stop && operands == [Int64] && result === Int64
    end
    op === :literal && return isempty(operands) && typeof(param) === result
    op === :if && return operands == [Bool] && result === Nothing
    op === :check && return operands == [Bool] && result === Nothing && param isa Int
    (op === :reserve || op === :release) && return operands == [Int64] && result === Int64
    op === :stop_gradient && return operands == [result]
    op === :call && return param isa Call && isempty(operands) && result === Nothing && fits(code, param)
    haskey(PRIMITIVES, op) && is_elementwise(op) && result !== Nothing || return false
    types = IRType[ArrayType(dtype, Int[]) for dtype in operands]
    return result_type(op, types, op === :cast ? Any[result] : NO_PARAMS) == ArrayType(result, Int[])
end

function fits(code::Code, (; program, arrays)::Call)
    ends_in_tuple(program) && allunique(arrays) && all(a -> is_local(code, a) && a <= array_count(code), arrays) || return false
    return IRType[array_type(code, a) for a in arrays] == [input_types(program); output_types(program)]
end

function encode(code::Code)
    sources = Source[]
    function position(source::Source)
        source in sources || push!(sources, source)
        return findfirst(==(source), sources)::Int - 1
    end
    encoded(block::Instructions)::Vector{Any} = Any[
        Any[String(i.op), i.result-1, i.args .- 1, i.array-1, encode_param(i.param), Any[encoded(b) for b in i.blocks], position(i.source)]
        for i in block
    ]
    types(list::Vector{IRType}) = Any[encode(type) for type in list]
    body = encoded(code.body)
    return JsonObject(
        "inputs" => types(code.inputs), "outputs" => types(code.outputs), "locals" => types(code.locals),
        "dtypes" => Any[DTYPE_NAMES[dtype] for dtype in code.dtypes],
        "sources" => Any[Any[source.file, source.line] for source in sources], "body" => body,
    )
end

encode_param(code::Code) = encode(code)
encode_param(call::Call) = Any[encode(call.program), call.arrays .- 1]

function decode_code(document::JsonObject)
    types(key::String) = IRType[decode_type(type) for type in document[key]::Vector{Any}]
    dtypes = DataType[decode_dtype(name::String) for name in document["dtypes"]::Vector{Any}]
    sources = Source[Source(s[1], s[2]) for s::Vector{Any} in document["sources"]::Vector{Any}]
    body = decode_block(document["body"]::Vector{Any}, dtypes, sources)
    return check_code(Code(types("inputs"), types("outputs"), types("locals"), dtypes, body))
end

function decode_block(entries::Vector{Any}, dtypes::Vector{DataType}, sources::Vector{Source})::Instructions
    ids(list) = Int[id + 1 for id::Int in list::Vector{Any}]
    block = Instruction[]
    for entry::Vector{Any} in entries
        op, result, param = Symbol(entry[1]::String), entry[2]::Int + 1, entry[5]
        param = op === :literal ? convert(dtypes[result], param) :
                op === :call ? Call(decode_program(param[1]::JsonObject), ids(param[2])) : param
        blocks = Instructions[decode_block(inner, dtypes, sources) for inner::Vector{Any} in entry[6]::Vector{Any}]
        push!(block, Instruction(op, result, ids(entry[3]), entry[4]::Int + 1, param, blocks, sources[entry[7]::Int+1]))
    end
    return block
end

function param_text(code::Code)
    io = IOBuffer()
    declared(range::UnitRange{Int}) = join(String["a$a: $(array_type(code, a))" for a in range], ", ")
    first_local = length(code.inputs) + length(code.outputs) + 1
    print(io, "code(", declared(1:length(code.inputs)), ") -> (", declared(length(code.inputs)+1:first_local-1), "):")
    isempty(code.locals) || print(io, "\n    local ", declared(first_local:array_count(code)))
    print_block(io, code, code.body, "\n    ")
    return String(take!(io))
end

function print_block(io::IO, code::Code, block::Instructions, newline::String)::Nothing
    for instruction in block
        (; op, result, args, array, param, blocks, source) = instruction
        parts = String["v$id" for id in args]
        (array != 0 || op === :load || is_write(instruction)) && pushfirst!(parts, array == STACK ? "stack" : "a$array")
        param isa Call ? push!(parts, replace(string(param.program), "\n" => newline), ("a$a" for a in param.arrays)...) :
        param === nothing || push!(parts, string(param))
        print(io, newline, result == 0 ? "" : "v$result: $(DTYPE_NAMES[code.dtypes[result]]) = ", op, '(', join(parts, ", "), ')')
        source === NO_SOURCE || op === :literal || print(io, "  # ", basename(source.file), ':', source.line)
        for (i, inner) in enumerate(blocks)
            i == 1 || isempty(inner) || print(io, newline, "else")
            print_block(io, code, inner, newline * "  ")
        end
    end
end
