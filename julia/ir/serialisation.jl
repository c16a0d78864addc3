# Programs as JSON documents; `docs/internals/formats.md` has the format. Ids count from 0 there, so ZERO is -1.

const FORMAT_VERSION = 1

function encode(program::Program)
    types, sources = Dict{IRType,Int}(), Dict{Source,Int}()
    index!(table, item) = get!(table, item, length(table))
    in_order(table) = permute!(collect(keys(table)), invperm(collect(values(table)) .+ 1))
    statements = Any[
        Any[
            String(s.op), s.args .- 1, Any[encode_param(param) for param in s.params],
            index!(types, s.type), index!(sources, s.source),
        ] for s in program.statements
    ]
    output = Any[program.output-1, index!(types, program.output_type)]
    return JsonObject(
        "version" => FORMAT_VERSION,
        "types" => Any[encode(type) for type in in_order(types)],
        "sources" => Any[Any[source.file, source.line] for source in in_order(sources)],
        "statements" => statements,
        "output" => output,
    )
end

encode(t::TupleType) = Any[encode(element) for element in t.elements]
encode(t::ArrayType) =
    JsonObject("dtype" => DTYPE_NAMES[t.dtype], "shape" => t.shape, "device" => String(t.device))

encode_param(param) = param
encode_param(param::DataType) = DTYPE_NAMES[param]
encode_param(param::Program) = encode(param)

"Read a program, checking every statement against its primitive's type rule."
function decode_program(document::JsonObject)
    version = get(document, "version", nothing)
    @expect version == FORMAT_VERSION "the program has format $version, not $FORMAT_VERSION"
    types = IRType[decode_type(type) for type in document["types"]::Vector{Any}]
    sources = Source[Source(s[1], s[2]) for s::Vector{Any} in document["sources"]::Vector{Any}]
    statements = Statement[]
    for entry::Vector{Any} in document["statements"]::Vector{Any}
        op, args = Symbol(entry[1]::String), Int[id + 1 for id::Int in entry[2]::Vector{Any}]
        source = sources[entry[5]::Int+1]
        params = decode_params(op, entry[3]::Vector{Any})
        push!(statements, Statement(op, args, params, types[entry[4]::Int+1], source))
    end
    return check_program(Program(statements, document["output"][1]::Int + 1, types[document["output"][2]::Int+1]))
end

decode_type(elements::Vector{Any}, limit::Float64=MAX_ARRAY_BYTES) = TupleType(IRType[decode_type(e, limit) for e in elements])
function decode_type(fields::JsonObject, limit::Float64=MAX_ARRAY_BYTES)
    shape = Ints(fields["shape"]::Vector{Any})
    @expect all(>=(0), shape) "the shape $shape has a negative size"
    check_addressable(decode_dtype(fields["dtype"]), shape, limit)
    return ArrayType(decode_dtype(fields["dtype"]), shape, Symbol(fields["device"]::String))
end

function decode_dtype(name::String)
    @expect haskey(DTYPES, name) "$name is not a dtype"
    return DTYPES[name]
end

function decode_params(op::Symbol, params::Vector{Any})
    @expect haskey(PRIMITIVES, op) "$op is not a primitive"
    declared = PRIMITIVES[op].params
    @expect length(params) == length(declared) "$op has the wrong number of parameters"
    isempty(params) && return NO_PARAMS
    decoded = Any[decode_param(param) for param in params]
    @expect all(i -> decoded[i] isa declared[i].second, eachindex(declared)) "$op has a parameter of a wrong type"
    op === :literal && (decoded[2] = convert(decoded[1]::DataType, decoded[2]))
    return decoded
end

decode_param(param) = param
decode_param(param::Vector{Any}) = Ints(param)
decode_param(param::String) = decode_dtype(param)
decode_param(param::JsonObject) =
    haskey(param, "ufunc") ? decode_ufunc(param["ufunc"]::String) : haskey(param, "body") ? decode_code(param) : decode_program(param)

"The special function of this name. `Solvers` has the method."
function decode_ufunc end

"`program`, if each statement reads only earlier ones and has the type that its rule gives it."
function check_program(program::Program)
    (; statements, output, output_type) = program
    for (position, (; op, args, params, type, source)) in enumerate(statements)
        lowest = op === :tuple ? ZERO : 1
        @expect all(id -> lowest <= id < position, args) "$op reads a value not yet defined"
        op === :input && continue
        operands = IRType[id == ZERO ? (type::TupleType).elements[i] : statements[id].type for (i, id) in enumerate(args)]
        inferred = result_type(op, operands, params)
        @expect inferred == type "$op at $source gives $inferred, not $type"
    end
    @expect 0 <= output <= length(statements) "the output is not a statement"
    @expect output == ZERO || statements[output].type == output_type "the output is not of type $output_type"
    return program
end
