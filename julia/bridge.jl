# The surface that Python calls: two C functions. `request` takes and answers JSON; `run_loaded`
# runs a program on NumPy's own memory. Neither lets an exception out. Python makes one call at a time.

"An optimised program that Python holds by its handle."
mutable struct Loaded
    const program::Program
    const inputs::Vector{ArrayType}
    const output_count::Int
    const plans::Dict{Vector{Ints},Plan}
    const bases::Vector{Address}
    strides::Vector{Ints}
    plan::Union{Nothing,Plan}
end

const MAX_LAYOUTS = 16
const LOADED = Dict{Int,Loaded}()

"The last answer or error, kept alive until Python has read it."
const REPLY = Ref("")

"The size of a Python object's header, which is where the fields of an `ndarray` start."
const OBJECT_HEADER = Ref(0)

"The leading fields of `PyArrayObject`, which are part of NumPy's stable ABI."
struct NumPyArray
    data::Address
    rank::Cint
    shape::Ptr{Int}
    strides::Ptr{Int}
end

function configure(message::JsonObject)
    OBJECT_HEADER[] = message["object_header"]
    message["blas_threads"] === nothing || BLAS.set_num_threads(message["blas_threads"]::Int)
    THREADS[] = BLAS.get_num_threads()
    return nothing
end

function load_program(message::JsonObject)
    foreach(handle -> delete!(LOADED, handle), message["release"]::Vector{Any})
    program = executable_form(decode_program(message["program"]::JsonObject))
    inputs, zeros = leaf_types(TupleType(input_types(program))), zero_outputs(program)
    outputs = count(!, zeros)
    bases = Vector{Address}(undef, CONSTANTS + length(inputs) + outputs)
    LOADED[message["handle"]::Int] = Loaded(program, inputs, outputs, Dict(), bases, Ints[], nothing)
    return zeros
end

loaded_of(message::JsonObject) = LOADED[message["handle"]::Int]

"What the most recently used plan of a program consists of."
function plan_statistics(message::JsonObject)
    plan = loaded_of(message).plan::Plan
    kernels = Kernel[(s isa ParallelLoop ? s.loop : s).kernel for s in plan.steps if s isa Union{TiledLoop,ParallelLoop}]
    return JsonObject(
        "steps" => length(plan.steps),
        "loops" => length(kernels),
        "compiled_loops" => count(kernel -> kernel.compiled != C_NULL, kernels),
        "parallel_loops" => count(step -> step isa ParallelLoop, plan.steps),
        "arena_bytes" => plan.arena_bytes,
    )
end

function evaluate(message::JsonObject)
    try
        return invokelatest(string, include_string(Main, message["source"]::String))
    finally
        flush(stdout)
    end
end

function infer_type(message::JsonObject)
    op, operands = Symbol(message["op"]::String), IRType[decode_type(t) for t in message["types"]::Vector{Any}]
    return encode(result_type(op, operands, decode_params(op, message["params"]::Vector{Any})))
end

const REQUESTS = Dict{String,Function}(
    "configure" => configure,
    "load" => load_program,
    "infer" => infer_type,
    "print" => message -> string(loaded_of(message).program),
    "fetch" => message -> encode(loaded_of(message).program),
    "statistics" => plan_statistics,
    "evaluate" => evaluate,
)

function failure_reply(@nospecialize(error))
    kind = error isa ProgramError ? error.kind : error isa OutOfMemoryError ? :memory : :julia
    return json_text(JsonObject("error" => String(kind), "message" => invokelatest(sprint, showerror, error)))
end

function request(text::Cstring)::Cstring
    REPLY[] = try
        message = parse_json(unsafe_string(text))::JsonObject
        json_text(JsonObject("result" => REQUESTS[message["request"]](message)))
    catch error
        failure_reply(error)
    end
    return pointer(REPLY[])
end

"`objects` are the addresses of `ndarray`s: the inputs, then the outputs. Returns null, or an error."
function run_loaded(handle::Int, objects::Ptr{Address})::Cstring
    try
        loaded = LOADED[handle]
        array(i::Int) = load(NumPyArray, unsafe_load(objects, i) + OBJECT_HEADER[])
        same_layout = loaded.plan !== nothing
        for (i, type) in enumerate(loaded.inputs)
            @expect holds(array(i).shape, array(i).rank, type.shape) "input $i is not a $type"
            same_layout = same_layout && holds(array(i).strides, array(i).rank, loaded.strides[i])
        end
        if !same_layout
            strides_of(a::NumPyArray) = Int[unsafe_load(a.strides, axis) for axis in 1:a.rank]
            select_plan!(loaded, Ints[strides_of(array(i)) for i in eachindex(loaded.inputs)])
        end
        for i in 1:length(loaded.inputs)+loaded.output_count
            loaded.bases[CONSTANTS+i] = array(i).data
        end
        execute!(loaded.plan::Plan, loaded.bases)
        return C_NULL
    catch error
        REPLY[] = failure_reply(error)
        return pointer(REPLY[])
    end
end

holds(values::Ptr{Int}, count::Integer, expected::Ints) =
    count == length(expected) && all(i -> unsafe_load(values, i) == expected[i], eachindex(expected))

function select_plan!(loaded::Loaded, strides::Vector{Ints})
    length(loaded.plans) >= MAX_LAYOUTS && empty!(loaded.plans)
    loaded.plan = get!(() -> Plan(loaded.program, strides), loaded.plans, strides)
    loaded.strides = strides
end

"Write the addresses of `request` and `run_loaded` to `table`."
function publish_entry_points(table::UInt)
    unsafe_store!(Ptr{Ptr{Cvoid}}(table), @cfunction(request, Cstring, (Cstring,)), 1)
    unsafe_store!(Ptr{Ptr{Cvoid}}(table), @cfunction(run_loaded, Cstring, (Int, Ptr{Address})), 2)
    return nothing
end

"Call a C function that never returns, in a state that lets other threads collect garbage."
function park(callback::UInt)
    ccall(:jl_enter_threaded_region, Cvoid, ())  # or only this thread could serve I/O and timers
    @ccall gc_safe = true $(Ptr{Cvoid}(callback))()::Cvoid
end
