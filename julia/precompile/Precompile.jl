"Workloads that run while the package is compiled, so that a first gradient finds native code."
module Precompile

using LinearAlgebra: BLAS

import ..Frontend, ..Crossing
using ..IR: ArrayType, Builder, Call, Float, IRType, JsonObject, NO_SOURCE, PRIMITIVES, Program, ProgramError, RECENT_OPAQUES, Source,
    Statement, Traced, TupleType, ZERO, apply, emit, encode, input, input_types, json_text, leaf_types, literal, make_tuple,
    decode_ufunc, new_inputs, parse_json, watch_signals, zeros_like
using ..Primitives: GENERAL, LOWER, add_slice, argsort, broadcast_to, cast, chain_matmul, cholesky, concatenate, cumulative_sum,
    det, eigh, gather, getindex, guard, iota, known, matmul, negative, on_diagonal, permute, reduce_max, reduce_min, reduce_sum,
    repeat_over_batch, reshape, scatter, scatter_add, set_slice, slice, slogdet, solve, split_axis, stop_gradient,
    transpose_matrices, true_positions, TupleTangent
using ..Passes: executable_form, finish, outputs_of, subprogram
using ..Transforms: wanted_gradients!
using ..Control: LINEAR_RULE, MIN_SPARED_CARRY, ScanParams, scan
using ..Nests: Writer, add!, block!, compute!, for_elements!, literal!, load!, new_local!, new_value!, new_variable!, transfer!, write!
using ..NN: CELLS, convolve, ctc, gate_count, recurrence, state_count
using ..CPU: Address, COMMON_DTYPES, ChunkShare, HAS_OBJECT_CODE, KERNELS, KERNEL_FOLDER, LEAST_STACK, LONG_SIGNAL, NEST_FUNCTIONS,
    Parts, Plan, Routine, RunOpaque, SMALL_MATRIX, SPARE_STACK, STACK_BUDGET, Share, THREADS, TransformRows, WORKSPACE, cache_object,
    cached_object, called, dense_strides, fourier_algorithm, kernel_expression, kernel_key, pointer_expression, serve, zero_outputs
using ..Crossing: CALLING_TRACES, Elements, HELD, RELEASED, constant_of, evaluate_in_main, hold_for_python, include_in_main,
    pyfunction, read_message
using ..Solvers: HostCall, RunUfunc, Ufunc, special_gradients
using ..Bridge: LOADED, Loaded, NumPyArray, REPLY, park, request, run_loaded

include("control.jl")
include("nests.jl")
include("recurrent.jl")
include("vision.jl")
include("solvers.jl")
include("crossing.jl")
include("programs.jl")

end
