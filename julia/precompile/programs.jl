# Sample programs, run from JSON to result while the package is compiled, so that a user's first
# gradient finds native code for every rule, pass and block. Rarer dtypes compile on first use.

"Differentiate `f` for its first argument, and send the program along the path that Python's take."
function rehearse(@nospecialize(f), @nospecialize(types::IRType...))
    builder = Builder()
    program = finish(f(new_inputs(builder, IRType[types...])...))
    builder = Builder()
    builder.source = Source("sample.py", 1)
    inputs = new_inputs(builder, input_types(program))
    y = emit(builder, :identity, [emit(builder, :call, inputs, Any[program])], Any[])
    gradients = emit(builder, :pullback, [y; inputs], Any[program, length(inputs)])
    results = [y, gradients]
    if all(type -> type isa ArrayType, types)
        for count in eachindex(inputs)
            stacked = Traced[i <= count ? repeat_over_batch(x, 2) : x for (i, x) in enumerate(inputs)]
            push!(results, emit(builder, :batch, stacked, Any[program, count, 2]))
        end
    end
    whole = finish(make_tuple(builder, results))
    message = JsonObject("request" => "load", "handle" => 0, "program" => encode(whole))
    send(message) && run_on_ones(LOADED[0])
end

"Whether the request succeeded. A missing rule is for its user to hear of, not a broken package."
function send(message::JsonObject)
    text = json_text(merge(message, JsonObject("id" => 0)))
    reply = GC.@preserve text unsafe_string(request(Cstring(pointer(text))))
    failure = get(parse_json(reply), "error", nothing)
    failure in (nothing, "no_rule") || error(reply)
    return failure === nothing
end

function run_on_ones(loaded::Loaded)
    outputs = leaf_types(loaded.program.output_type)[.!zero_outputs(loaded.program)]
    types = [loaded.inputs; outputs]
    data = Any[ones(type.dtype, prod(type.shape)) for type in types]
    strides = [dense_strides(type.shape, type.dtype) for type in types]
    GC.@preserve data strides types begin
        arrays = [
            NumPyArray(pointer(data[i]), length(strides[i]), pointer(types[i].shape), pointer(strides[i]))
            for i in eachindex(types)
        ]
        objects = Address[pointer(arrays, i) for i in eachindex(arrays)]
        for _ in 1:2
            failure = GC.@preserve arrays objects run_loaded(0, pointer(objects))
            failure == C_NULL || error(unsafe_string(failure))
        end
    end
end

function rehearse_elementwise(dtype::DataType)
    matrix, row = ArrayType(dtype, [5, 4]), ArrayType(dtype, [4])
    for (op, primitive) in PRIMITIVES
        primitive.scalar !== nothing && dtype <: primitive.infer.dtypes || continue
        types = [ArrayType(Bool, [4]), matrix, row][end-primitive.arity+1:end]
        rehearse((args...) -> apply(op, Traced[args...], Any[]), types...)
    end
    rehearse(x -> x .* literal(x.builder, dtype, 1) .+ 1, matrix)
    for target in COMMON_DTYPES
        rehearse(x -> cast(x, target), matrix)
    end
end

function rehearse_arrays(dtype::DataType)
    cube, index = ArrayType(dtype, [4, 40, 30]), ArrayType(Int64, [2])
    pair(a::Traced, b::Traced) = make_tuple(a.builder, [a, b])
    for reduce in (reduce_sum, reduce_max, reduce_min)
        rehearse(x -> reduce(x, [1, 2]), cube)
    end
    rehearse(TupleType(IRType[cube, TupleType(IRType[cube, cube])]), index) do xs, i
        inner = getindex(xs, 1)
        x, indices = getindex(xs, 0) .* getindex(inner, 0) .* getindex(inner, 1), pair(i, i)
        guard(i, broadcast_to(literal(i.builder, Int64, 1), [2]))
        rows = gather(x, indices)
        x = scatter_add(scatter(x, indices, rows), indices, stop_gradient(rows))
        corner = slice(x, [0, 1, 0], [0, 2, 1], [3, 3])
        x = add_slice(set_slice(x, corner, [1, 0, 0], [0, 1, 1]), corner, [2, 0, 0], [0, 1, 1])
        x = set_slice(x, slice(x, [0, 0, 0], [0, 1, 1], [3, 3]) .+ corner, [0, 0, 0], [0, 1, 1])
        x = concatenate(pair(getindex(split_axis(x, 0, [1, 3]), 1), x), 0)
        x = cumulative_sum(matmul(x, transpose_matrices(x)), 1)
        x = reshape(permute(x, [2, 0, 1]), [280, 40])
        column = slice(x, [0, 0], [1, 1], [40, 1])
        pair(pair(matmul(x, column), argsort(x)), true_positions(i .== i, 2))
    end
    dtype <: Float || return
    rehearse(cube) do x
        x = reshape(broadcast_to(x, [2, 4, 40, 30]), [8, 40, 30])
        chain_matmul(x, transpose_matrices(x)) .* negative.((literal(x.builder, dtype, 4) .* 2 .+ 3 .- 1) ./ 5)
    end
end

"Arrays that are held in registers, and arrays that are large enough to be taken in chunks."
function rehearse_sizes(dtype::DataType)
    rehearse(ArrayType(dtype, [2, 2]), ArrayType(dtype, [40])) do a, long
        guard(a .< 2, a .< 3)
        guard(long .< 2, long .< 3)
        row = reshape(reduce_sum(matmul(a, transpose_matrices(a)), [0]), [1, 2])
        joined = concatenate(make_tuple(a.builder, [row, known(a .* a, a)]), 0)
        set_slice(long, slice(joined, [0, 0], [1, 0], [3]), [1], [1]) .^ 6
    end
    rehearse(ArrayType(dtype, [4000, 1, 4]), ArrayType(dtype, [5, 4])) do points, centres
        offsets = points .- centres
        squares = matmul(reshape(offsets, [4000, 5, 1, 4]), reshape(offsets, [4000, 5, 4, 1]))
        reduce_max(sin.(reshape(squares, [4000, 5, 1]) .* offsets), [0, 2])
    end
    rehearse(ArrayType(dtype, [5, 20]), ArrayType(Int64, [8000])) do table, picks
        indices = make_tuple(table.builder, [picks])
        scatter_add(table, indices, sin.(gather(table, indices)))
    end
end

function rehearse_linalg(dtype::DataType, size::Int)
    rehearse(ArrayType(dtype, [size, size])) do x
        a = x .+ cast(on_diagonal(x), dtype) .* cumulative_sum(x, 0)
        make_tuple(x.builder, [solve(a, x, GENERAL), cholesky(a), slogdet(a), det(a), eigh(a, LOWER)])
    end
end

"All but the compiling itself, whose result would be tied to this process."
function rehearse_kernel_cache()
    foreach(pointer_expression ∘ kernel_expression, values(KERNELS))
    keys = Vector{UInt8}[kernel_key(kernel.body) for kernel in values(KERNELS)]
    HAS_OBJECT_CODE && mktempdir() do folder
        KERNEL_FOLDER[] = joinpath(folder, "kernels")
        cache_object(keys[1], keys[2])
        cached_object(keys[1])
    end
    KERNEL_FOLDER[] = ""
end

if ccall(:jl_generating_output, Cint, ()) == 1
    # Methods of Base that are reached by dynamic dispatch are left out of the image unless they are
    # tagged. Compiling even one would bring LLVM into every process's memory.
    ccall(:jl_tag_newly_inferred_enable, Cvoid, ())
    ENV["PYJDIFF_VERIFY"] = "1"  # in this process only
    send(JsonObject("request" => "configure", "object_header" => 0, "blas_threads" => nothing, "kernel_folder" => nothing))
    THREADS[] = 2  # planned for, but no thread is started in this process
    for dtype in (Float64, Float32)
        builder = Builder()
        x = input(builder, ArrayType(dtype, [200_000]))
        shifted = add_slice(add_slice(zeros_like(x, [200_001]), x, [0], [1]), x, [1], [1])
        Plan(finish(make_tuple(builder, [shifted, reduce_sum(x, [0]), reduce_max(x, [0])])), [[sizeof(dtype)]])
    end
    THREADS[] = 1
    precompile(serve, (Ptr{Cvoid},))
    foreach(job -> precompile(Tuple{job,Address}), (Share, ChunkShare, Parts))
    for dtype in COMMON_DTYPES
        rehearse_elementwise(dtype)
        rehearse_arrays(dtype)
    end
    foreach(rehearse_sizes, (Float64, Float32))
    foreach(rehearse_linalg, (Float64, Float32, Float64), (2, 2, SMALL_MATRIX + 1))
    rehearse(x -> solve(x, x, LOWER), ArrayType(Float64, [20, 20]))
    precompile(Tuple{TransformRows,Routine,Vector{Address},Type{ComplexF64}})
    precompile(fourier_algorithm, (Int, Bool))
    rehearse_control()
    rehearse_nests()
    foreach(rehearse_vision, (Float64, Float32))
    rehearse_recurrent()
    rehearse_solvers()
    rehearse_kernel_cache()
    Frontend.rehearse()
    rehearse_crossing()
    foreach(name -> send(JsonObject("request" => name, "handle" => 0)), ("print", "fetch", "statistics"))
    Crossing.failure_reply(ProgramError(:guard, "sample", Source("sample.py", 1)))
    precompile(Crossing.publish_entry_points, (UInt,))
    precompile(park, (UInt,))
    precompile(watch_signals, (JsonObject,))
    Crossing.failure_reply(InterruptException())
    precompile(BLAS.set_num_threads, (Int,))
    ccall(:jl_tag_newly_inferred_disable, Cvoid, ())
    # Addresses do not outlive this process.
    empty!(KERNELS)
    empty!(NEST_FUNCTIONS)
    SPARE_STACK.stack, SPARE_STACK.capacity = C_NULL, 0
    empty!(LOADED)
    WORKSPACE.at, WORKSPACE.bytes = C_NULL, 0
end
