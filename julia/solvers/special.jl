# SciPy's special functions. Each runs as the C loop of its ufunc, and Python states its derivatives
# (`pyjdiff/_ext/scipy/compiled.py`).

"A ufunc of `scipy.special`, as the parameter of a statement. There is one for each name."
mutable struct Ufunc
    const name::String
    const arity::Int
    "By the dtypes of its operands and results, the addresses of a loop and of that loop's data."
    const loops::Dict{Vector{DataType},NTuple{2,Address}}
end

const UFUNCS, UFUNCS_LOCK = Dict{String,Ufunc}(), ReentrantLock()

IR.param_text(f::Ufunc) = f.name
IR.encode_param(f::Ufunc) = JsonObject("ufunc" => f.name)

# The loops are fetched as a program is read, since Python cannot be called while it is planned.
function IR.decode_ufunc(name::String)
    known = @lock UFUNCS_LOCK get(UFUNCS, name, nothing)
    known === nothing || return known
    reply = Crossing.ask_python(JsonObject("ufunc" => name))
    f = Ufunc(name, reply["arity"]::Int, Dict{Vector{DataType},NTuple{2,Address}}())
    for loop::Vector{Any} in reply["loops"]::Vector{Any}
        dtypes = DataType[decode_dtype(dtype::String) for dtype in loop[1]::Vector{Any}]
        f.loops[dtypes] = (Address(loop[2]::Int), Address(loop[3]::Int))
    end
    return @lock UFUNCS_LOCK get!(UFUNCS, name, f)
end

# The tuple of the `results` of `ufunc`, which have this `dtype`, for operands of one shape.
@primitive special(operands..., ufunc::Ufunc, dtype::DataType, results::Int; leading_axes) = begin
    @expect !isempty(operands) && 1 <= results <= 4 && all(t -> t isa ArrayType, operands) "special takes and returns arrays"
    @expect allequal([t.shape for t in operands]) "the operands of special differ in shape"
    TupleType(IRType[with_dtype(first(operands), dtype) for i in 1:results])
end

"The derivative of each result in the operand at `position`; or why there is none."
function partial_derivatives(builder::Builder, args::Vector{Traced}, f::Ufunc, position::Int)::Union{Vector{Traced},String}
    reply = Crossing.ask_python(JsonObject(
        "ufunc" => f.name, "position" => position - 1, "dtypes" => Any[encode_param(dtype_of(x)) for x in args],
        "source" => Any[builder.source.file, builder.source.line]))
    haskey(reply, "missing") && return reply["missing"]::String
    program = decode_program(reply["program"]::JsonObject)
    # Python's program is for single numbers.
    for size in reverse(shape_of(first(args)))
        program = batched_subprogram(program, fill(true, length(args)), fill(true, length(output_types(program))), size)
    end
    return outputs_of(builder, program, args)
end

function special_gradients(builder::Builder, args::Vector{Traced}, wanted::Mask, dy::TupleTangent, f::Ufunc, ::DataType, ::Int)
    tangents = Tangent[ZeroTangent() for _ in args]
    for position in findall(wanted)
        partials, type = partial_derivatives(builder, args, f, position), args[position].type::ArrayType
        if partials isa String
            rule = MissingRule(partials, builder.source)
            absent = interned_opaque(rule, "missing rule of $(f.name)", rule, IRType[], IRType[type], "")
            tangents[position] = getindex(emit(builder, :opaque, Traced[], Any[absent]), 0)
            continue
        end
        for result in seeded_positions(dy)
            term = emit(builder, :chain_multiply, Traced[part(dy, result - 1)::Traced, partials[result]])
            tangents[position] = accumulate_tangent!(tangents[position], project(term, type))
        end
    end
    return tangents
end

narrow_special(used::Mask, f::Ufunc, rest...) = Narrowed(fill(true, f.arity), fill(true, length(used)), Any[f, rest...])

set_rules(:special; gradients=special_gradients, narrow=narrow_special)

"Calls the loop of a ufunc on vectors."
struct RunUfunc <: Function
    loop::Address
    data::Address
    "The operands, and then the results."
    views::Vector{View}
    pointers::Vector{Address}
    "The loop's count, and then the stride of each view."
    sizes::Ints
end

"An interrupt is noticed after this many elements."
const UFUNC_BLOCK = 1 << 14

function ((; loop, data, views, pointers, sizes)::RunUfunc)(bases::Vector{Address}, ::Address)
    count = first(views).shape[1]
    for start in 0:UFUNC_BLOCK:count-1
        start == 0 || check_interrupt()
        sizes[1] = min(UFUNC_BLOCK, count - start)
        for i in eachindex(views)
            pointers[i] = address(bases, views[i]) + start * sizes[i+1]
        end
        call, arrays, size, strides = Ptr{Cvoid}(loop), pointer(pointers), pointer(sizes), pointer(sizes, 2)
        # To warn, it may wait for Python's lock.
        GC.@preserve pointers sizes @ccall gc_safe = true $call(arrays::Ptr{Address}, size::Ptr{Int}, strides::Ptr{Int}, data::Address)::Cvoid
    end
    return nothing
end

function lower_special(lowering::Lowering, type::TupleType, operands::Vector{View}, params::Vector{Any})
    f, results = params[1]::Ufunc, View[new_array(t.dtype, t.shape) for t::ArrayType in type.elements]
    flat = [prod(first(operands).shape)]
    as_vector(x::View)::View = (view = reshape_view(x, flat); view === nothing ? reshape_view(dense(lowering, x), flat) : view)
    inputs = View[as_vector(x) for x in operands]
    views = [inputs; View[as_vector(y) for y in results]]
    dtypes = DataType[view.dtype for view in views]
    @expect length(inputs) == f.arity && haskey(f.loops, dtypes) "$(f.name) is applied to the wrong types"
    loop, data = f.loops[dtypes]
    run = RunUfunc(loop, data, views, Vector{Address}(undef, length(views)), Int[0; Int[view.strides[1] for view in views]])
    flat[1] == 0 || control!(lowering, run, InnerPlan[], inputs, results)
    return Any[y for y in results]
end

lowers_control(lower_special, :special)
