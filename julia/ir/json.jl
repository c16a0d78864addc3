# JSON as Python's `json` module speaks it, with NaN and Infinity. The standard library has none.

const JsonObject = Dict{String,Any}
const JSON_WORDS = Pair{String,Any}[
    "true" => true, "false" => false, "null" => nothing,
    "NaN" => NaN, "Infinity" => Inf, "-Infinity" => -Inf,
]
const JSON_ESCAPES = Dict('b' => '\b', 'f' => '\f', 'n' => '\n', 'r' => '\r', 't' => '\t')

mutable struct JsonReader
    const text::String
    position::Int
end

function parse_json(text::String)
    reader = JsonReader(text, 1)
    value = read_value!(reader)
    @expect reader.position > ncodeunits(rstrip(text)) "text follows the JSON document"
    return value
end

function peek_byte(reader::JsonReader)
    @expect reader.position <= ncodeunits(reader.text) "the JSON document ends too early"
    return Char(codeunit(reader.text, reader.position))
end

function take_byte!(reader::JsonReader)
    byte = peek_byte(reader)
    reader.position += 1
    return byte
end

"Skip white space, then consume `expected` if it is next."
function accept!(reader::JsonReader, expected::Char)
    while peek_byte(reader) in (' ', '\n', '\r', '\t')
        reader.position += 1
    end
    found = peek_byte(reader) == expected
    reader.position += found
    return found
end

require!(reader::JsonReader, expected::Char) =
    @expect accept!(reader, expected) "expected $expected at byte $(reader.position) of the JSON"

function read_value!(reader::JsonReader, depth::Int=0)
    @expect depth <= MAX_JSON_DEPTH "the JSON is nested more than $MAX_JSON_DEPTH levels deep"
    check_interrupt()
    accept!(reader, '"') && return read_string!(reader)
    if accept!(reader, '[')
        items = Any[]
        while !accept!(reader, ']')
            isempty(items) || require!(reader, ',')
            push!(items, read_value!(reader, depth + 1))
        end
        return items
    elseif accept!(reader, '{')
        fields = JsonObject()
        while !accept!(reader, '}')
            isempty(fields) || require!(reader, ',')
            require!(reader, '"')
            key = read_string!(reader)
            require!(reader, ':')
            fields[key] = read_value!(reader, depth + 1)
        end
        return fields
    end
    return read_atom!(reader)
end

function read_atom!(reader::JsonReader)
    start, small = reader.position, 0
    while reader.position <= min(ncodeunits(reader.text), start + 17) && isdigit(peek_byte(reader))
        small = 10 * small + (take_byte!(reader) - '0')
    end
    # Most of a program is short whole numbers in lists.
    start < reader.position <= ncodeunits(reader.text) && peek_byte(reader) in (',', ']') && return small
    while reader.position <= ncodeunits(reader.text) &&
              !(peek_byte(reader) in (',', ']', '}', ' ', '\n', '\r', '\t'))
        reader.position += 1
    end
    token = SubString(reader.text, start, prevind(reader.text, reader.position))
    integer = tryparse(Int, token; base=10)
    integer === nothing || return integer
    for (word, value) in JSON_WORDS
        token == word && return value
    end
    number = all(isdigit, token) ? tryparse(UInt64, token) : tryparse(Float64, token)
    @expect number !== nothing "unexpected text at byte $start of the JSON"
    return number
end

function read_string!(reader::JsonReader)
    start, bytes = reader.position, codeunits(reader.text)
    stop = findnext(byte -> byte == UInt8('"') || byte == UInt8('\\'), bytes, start)
    if stop !== nothing && bytes[stop] == UInt8('"')
        reader.position = stop + 1
        return GC.@preserve bytes unsafe_string(pointer(bytes, start), stop - start)
    end
    text = IOBuffer()
    while (byte = take_byte!(reader)) != '"'
        if byte != '\\'
            write(text, UInt8(byte))
        elseif (escaped = take_byte!(reader)) == 'u'
            digits = String([take_byte!(reader) for _ in 1:4])
            write(text, Char(parse(UInt16, digits; base=16)))
        else
            write(text, get(JSON_ESCAPES, escaped, escaped))
        end
    end
    return String(take!(text))
end

json_text(value) = sprint(write_json, value)

write_json(io::IO, value::Integer) = print(io, value)
write_json(io::IO, ::Nothing) = print(io, "null")
write_json(io::IO, value::AbstractFloat) =
    print(io, isinf(value) ? (value > 0 ? "Infinity" : "-Infinity") : Float64(value))

function write_json(io::IO, text::String)
    print(io, '"')
    for byte in codeunits(text)
        (byte == UInt8('"') || byte == UInt8('\\')) && write(io, UInt8('\\'))
        byte >= 0x20 ? write(io, byte) : print(io, "\\u", string(byte; base=16, pad=4))
    end
    print(io, '"')
end

function write_json(io::IO, items::Vector)
    print(io, '[')
    for (position, item) in enumerate(items)
        position > 1 && print(io, ',')
        write_json(io, item)
    end
    print(io, ']')
end

function write_json(io::IO, fields::JsonObject)
    print(io, '{')
    for (position, (key, value)) in enumerate(fields)
        position > 1 && print(io, ',')
        write_json(io, key)
        print(io, ':')
        write_json(io, value)
    end
    print(io, '}')
end
