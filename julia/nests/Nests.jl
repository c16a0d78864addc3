"Captured loops: the primitive `nest`, and the passes over its code. `docs/internals/ir.md` describes them."
module Nests

using ..IR: @expect, @primitive, ArrayType, Builder, Call, Code, IRType, Instruction, Instructions, Ints, Mask, NO_PARAMS, NO_SOURCE,
    PRIMITIVES, Program, ProgramError, STACK, Source, Statement, Traced, TupleType, array_count, array_type, call_inputs,
    call_outputs, definitions, elements_of, emit, flattened, holds_floats, index_of, input, input_ids, input_types, instantiate,
    is_elementwise, is_input, is_local, is_loop, is_write, literal, new_inputs, output_types, set_rules, slot_count, symbolic_zero, traits, types_of
using ..Primitives: Tangent, TupleTangent, from_tangent, part, parts_at, seeded_positions, spread_tangents, tangent_at, to_tangent
using ..Passes: Narrowed, finish, outputs_of, subprogram
using ..Transforms: apply_rule, gradients!, wanted_gradients!
using ..Control: batch_by_scan, forward_mode!

include("writer.jl")
include("simplify.jl")
include("derivatives.jl")
include("tangent.jl")
include("sinking.jl")
include("saving.jl")
include("reverse.jl")
include("nest.jl")

end
