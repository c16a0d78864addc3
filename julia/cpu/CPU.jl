"The executor, which plans and runs optimised programs. `docs/internals/executors.md` describes it."
module CPU

import Base: +, -, *
using LinearAlgebra: BLAS, LAPACK

using ..IR: @expect, ArrayType, Builder, Call, Code, Float, IRType, Inexact, Instruction, Instructions, Ints, NO_SOURCE, Opaque,
    PRIMITIVES, Program, ProgramError, STACK, Source, Statement, Traced, TupleType, ZERO, array_count, array_type, check_addressable,
    check_interrupt, complex_dtype, contains_statement, definitions, emit, flattened, input, input_ids, is_control, is_elementwise,
    is_indexing, is_local, is_loop, is_write, last_uses, leaf_types, make_tuple, operands, same_code, slot_count, sum_dtype, traits,
    uses_stack, with_entry, with_shape
using ..Math: AllLanes, Cast, HAS_AVX512, Lanes, VECTOR_BYTES, VECTOR_REGISTERS, WithinReach, chain_multiply, define_in_llvm,
    each_register, erf, erfc, if_less, lane_count, lanes_of, load_lanes, logaddexp, numpy_add, numpy_maximum, numpy_minimum,
    prefetch, signed_bits, sorts_before, splat, store_lanes!, sum_lanes, vector_cos, vector_digamma, vector_exp, vector_expm1,
    vector_gammaln, vector_log, vector_log10, vector_log1p, vector_log2, vector_power, vector_remainder, vector_sin, vector_tanh
using ..Primitives: GENERAL, LOWER, OF_QR, UNDEFINED_GRADIENTS, broadcast_to, kept_shape, part_starts, permute
using ..Passes: executable_form, finish, is_guard, is_update, reads_first, reordered
using ..Control: ScanParams, carry_count, split_step, with_residuals
using ..Nests: simplified
using ..NN: CELLS, Cell, adds_projections, advance, gate_count, history_count, retreat, state_count

include("memory.jl")
include("routines.jl")
include("matrices.jl")
include("matmul.jl")
include("call_tables.jl")
include("blocks.jl")
include("scalar_machine.jl")
include("lowering.jl")
include("layouts.jl")
include("lower_primitives.jl")
include("lower_products.jl")
include("lower_scalars.jl")
include("fft.jl")
include("fourier.jl")
include("fusion.jl")
include("transfers.jl")
include("small_matrices.jl")
include("linalg.jl")
include("indexing.jl")
include("kernels.jl")
include("code_generation.jl")
include("object_code.jl")
include("kernel_cache.jl")
include("tiling.jl")
include("packed_products.jl")
include("vector_products.jl")
include("loops.jl")
include("arena.jl")
include("workspace.jl")
include("placement.jl")
include("workers.jl")
include("parallel.jl")
include("plan.jl")
include("triangular.jl")
include("control.jl")
include("nest_code.jl")
include("nests.jl")
include("regions.jl")
include("chunks.jl")
include("convolution.jl")
include("ctc.jl")
include("recurrence.jl")
include("opaque.jl")
include("work.jl")

end
