"The primitives that Python computes during a run: black boxes, roots, ODEs, sparse systems and special functions."
module Solvers

import ..IR, ..Crossing
using ..IR: @expect, @primitive, ArrayType, Builder, IRType, Ints, JsonObject, Mask, Program, ProgramError, Source, Statement,
    Traced, TupleType, ZERO, batched_type, contains_statement, dtype_of, elements_of, emit, encode, input_types, instantiate,
    interned_opaque, is_complex, json_text, literal, make_tuple, output_types, read_inputs, result_type, row_type, set_rules,
    shape_of, symbolic_zero, types_of, with_dtype, zeros_like, check_interrupt, decode_dtype, decode_program, encode_param
using ..Math: chain_multiply
using ..Primitives: GENERAL, Tangent, TupleTangent, UNDEFINED_GRADIENTS, broadcast_to, cast, chain_matmul, check_defined,
    concatenate, gather, getindex, iota, matmul, negative, part, parts_at, permute, reduce_max, reduce_sum, reshape, slice, solve,
    solve_transposed, split_axis, spread_tangents, stop_gradient, tangent_at, transpose_matrices, ZeroTangent, accumulate_tangent!,
    project, seeded_positions
using ..Passes: Narrowed, check_subprogram, optimise, outputs_of, subprogram, with_inputs
using ..Transforms: MissingRule, batch!, batched_subprogram, gradients!, jacobian_program, wanted_gradients!
using ..Control: batch_by_scan, forward_mode!, has_nonlinear_rule
using ..CPU: Address, InnerPlan, Lowering, View, address, control!, dense, lowers_control, new_array, reshape_view

include("vectors.jl")
include("host.jl")
include("implicit.jl")
include("ode.jl")
include("special.jl")

end
