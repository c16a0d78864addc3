# Native code as an ELF object, which outlives its process. Only a self-contained function can be
# one: it calls nothing of Julia's, and reads nothing but its arguments and its own constants. Linking
# that is a matter of filling in a few addresses, and needs neither LLVM nor Julia's compiler.

"Where this has been tested. It relies on the code model of Julia's JIT, and on its reflection."
const HAS_OBJECT_CODE = Sys.islinux() && Sys.ARCH === :x86_64 && v"1.12" <= VERSION < v"1.13-"

"The optimised LLVM module of one function, until it is compiled."
struct LLVMFunction
    owner::Ptr{Cvoid}
    value::Ptr{Cvoid}
end

"The object of `f` for these arguments, as Julia's JIT would compile it; empty if it is tied to this process."
function object_code(@nospecialize(f), arguments::Core.SimpleVector)
    world, signature = Base.get_world_counter(), Tuple{typeof(f),arguments...}
    instance = ccall(:jl_method_lookup_by_tt, Any, (Any, Csize_t, Any), signature, world, nothing)::Core.MethodInstance
    # Loading the REPL invalidates what calls the compiler directly, and so would the whole executor.
    source = invokelatest(Base.Compiler.typeinf_code, invokelatest(Base.Compiler.NativeInterpreter, world), instance, true)
    source isa Core.CodeInfo || return UInt8[]
    options = Base.CodegenParams(; debug_info_kind=Cint(0), debug_info_level=Cint(0), safepoint_on_entry=false, gcstack_arg=false)
    emitted = Ref(LLVMFunction(C_NULL, C_NULL))
    @ccall jl_get_llvmf_defn(
        emitted::Ptr{LLVMFunction}, instance::Any, source::Any, false::Bool, true::Bool, options::Base.CodegenParams,
    )::Cvoid
    emitted[].value == C_NULL && return UInt8[]
    is_tied = is_tied_to_process(emitted[])
    # This also frees the module.
    object = @ccall jl_dump_function_asm(
        emitted::Ptr{LLVMFunction}, true::Bool, "att"::Cstring, "none"::Cstring, false::Bool, false::Bool,
    )::Ref{String}
    return is_tied ? UInt8[] : Vector{UInt8}(object)
end

"Whether it holds a literal address, or assembly, by which Julia finds its task. An object shows neither."
function is_tied_to_process(f::LLVMFunction)
    Libc.Libdl.dlopen(Base.libllvm_name; throw_error=false) === nothing && return true  # for all we can tell
    whole = ccall((:LLVMGetGlobalParent, Base.libllvm_name), Ptr{Cvoid}, (Ptr{Cvoid},), f.value)
    printed = ccall((:LLVMPrintModuleToString, Base.libllvm_name), Cstring, (Ptr{Cvoid},), whole)
    text = unsafe_string(printed)
    ccall((:LLVMDisposeMessage, Base.libllvm_name), Cvoid, (Cstring,), printed)
    return occursin("inttoptr (", text) || occursin(" asm ", text)
end

struct ElfSection
    name::UInt32
    type::UInt32
    flags::UInt64
    address::UInt64
    offset::Int
    bytes::Int
    link::UInt32
    target::UInt32
    alignment::Int
    entry_bytes::Int
end

struct ElfSymbol
    name::UInt32
    kind::UInt8
    visibility::UInt8
    section::UInt16
    offset::Int
    bytes::Int
end

struct ElfRelocation
    offset::Int
    type::UInt32
    symbol::UInt32
    addend::Int
end

const ELF_SECTIONS_AT, ELF_SECTION_COUNT_AT = 0x28, 0x3c
const ELF_CONTENTS, ELF_SYMBOLS, ELF_RELOCATIONS = 1, 2, 4
const ELF_WRITABLE, ELF_ALLOCATED = 0x1, 0x2
const ELF_GLOBAL_FUNCTION, ELF_ABSOLUTE_64 = 0x12, 1

function read_records(::Type{T}, object::Vector{UInt8}, offset::Int, count::Int) where {T}
    checkbounds(object, offset+1:offset+count*sizeof(T))
    return GC.@preserve object T[load(T, pointer(object) + offset, i) for i in 1:count]
end

read_records(::Type{T}, object::Vector{UInt8}, section::ElfSection) where {T} =
    read_records(T, object, section.offset, section.bytes ÷ sizeof(T))

"Code and constants, laid out from address 0."
struct Relocatable
    bytes::Vector{UInt8}
    entry::Int
    "Where an address within it goes, and which."
    addresses::Vector{Pair{Int,Int}}
    "The same for functions of the C library."
    imports::Vector{Pair{Int,Ptr{Cvoid}}}
end

"What LLVM turns loops into. Any other name gives null."
c_function(name::String) =
    name == "memset" ? cglobal(:memset) : name == "memcpy" ? cglobal(:memcpy) : name == "memmove" ? cglobal(:memmove) : C_NULL

"The contents of an object, or `nothing` unless it is one self-contained function."
function lay_out(object::Vector{UInt8})
    count = Int(read_records(UInt16, object, Int(ELF_SECTION_COUNT_AT), 1)[1])
    sections = read_records(ElfSection, object, read_records(Int, object, Int(ELF_SECTIONS_AT), 1)[1], count)
    bytes, starts = UInt8[], Dict{Int,Int}()
    for (index, section) in enumerate(sections)
        section.flags & ELF_ALLOCATED == 0 && continue
        section.type == ELF_CONTENTS && section.flags & ELF_WRITABLE == 0 || return nothing
        start = starts[index-1] = round_up(length(bytes), max(section.alignment, 1))
        append!(append!(bytes, zeros(UInt8, start - length(bytes))), read_records(UInt8, object, section))
    end
    table = sections[findfirst(section -> section.type == ELF_SYMBOLS, sections)::Int]
    symbols, names = read_records(ElfSymbol, object, table), read_records(UInt8, object, sections[table.link+1])
    functions = filter(symbol -> symbol.kind == ELF_GLOBAL_FUNCTION, symbols)
    length(functions) == 1 || return nothing
    code = Relocatable(bytes, starts[functions[1].section] + functions[1].offset, Pair{Int,Int}[], Pair{Int,Ptr{Cvoid}}[])
    for section in sections
        section.type == ELF_RELOCATIONS || continue
        for relocation in read_records(ElfRelocation, object, section)
            relocation.type == ELF_ABSOLUTE_64 || return nothing
            at, symbol = starts[section.target] + relocation.offset, symbols[relocation.symbol+1]
            if haskey(starts, symbol.section)
                push!(code.addresses, at => starts[symbol.section] + symbol.offset + relocation.addend)
            else
                imported = c_function(GC.@preserve names unsafe_string(pointer(names) + symbol.name))
                imported == C_NULL && return nothing
                push!(code.imports, at => imported + relocation.addend)
            end
        end
    end
    return code
end

const PROT_READ, PROT_WRITE, PROT_EXEC, MAP_PRIVATE_ANONYMOUS = 0x1, 0x2, 0x4, 0x22

"A pointer to the function in `object`, valid for good; or null if it cannot be linked."
function link_object(object::Vector{UInt8})
    code = isempty(object) ? nothing : lay_out(object)
    code === nothing && return C_NULL
    size = length(code.bytes)
    at = @ccall mmap(
        C_NULL::Address, size::Csize_t, (PROT_READ | PROT_WRITE)::Cint, MAP_PRIVATE_ANONYMOUS::Cint, (-1)::Cint, 0::Int,
    )::Address
    at == Address(-1) && return C_NULL
    GC.@preserve code unsafe_copyto!(at, pointer(code.bytes), size)
    foreach(((offset, target),) -> store!(at + offset, at + target), code.addresses)
    foreach(((offset, imported),) -> store!(at + offset, imported), code.imports)
    (@ccall mprotect(at::Address, size::Csize_t, (PROT_READ | PROT_EXEC)::Cint)::Cint) == 0 && return Ptr{Cvoid}(at + code.entry)
    @ccall munmap(at::Address, size::Csize_t)::Cint
    return C_NULL
end
