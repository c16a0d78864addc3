# In a message an array is its type and the address of its elements. The sender keeps them alive,
# and the receiver copies them before it does anything else.

"The elements of an array or a number, on their way to or from Python."
struct Elements
    array::Array
end

function write_json(io::IO, (; array)::Elements)
    address = Int(UInt(pointer(array)::Ptr))
    write_json(io, JsonObject("address" => address, "dtype" => DTYPE_NAMES[eltype(array)], "shape" => Int[size(array)...]))
end

read_message(text::Cstring) = with_elements!(parse_json(unsafe_string(text)))::JsonObject

function with_elements!(@nospecialize(value))
    if value isa Vector{Any}
        map!(with_elements!, value, value)
    elseif value isa JsonObject && haskey(value, "address")
        dtype, shape = decode_dtype(value["dtype"]::String), Ints(value["shape"]::Vector{Any})
        array = Array{dtype}(undef, (shape...,))
        GC.@preserve array memmove(pointer(array)::Ptr, Address(value["address"]::Int), prod(shape) * item_size(dtype))
        return Elements(array)
    elseif value isa JsonObject && !haskey(value, "statements")
        map!(with_elements!, values(value))
    end
    return value
end

memmove(to::Ptr, from::Address, bytes::Int) = @ccall memmove(to::Ptr{Cvoid}, from::Ptr{Cvoid}, bytes::Csize_t)::Ptr{Cvoid}
