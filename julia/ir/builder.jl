"What makes two statements the same computation."
struct Computation
    op::Symbol
    args::Ints
    params::Vector{Any}
    "Kept, since a growing table would otherwise visit every statement again."
    hash::UInt
end

function Computation(op::Symbol, args::Ints, params::Vector{Any})
    seed = hash_ints(args, objectid(op))
    for param in params
        seed = param isa Ints ? hash_ints(param, seed) : param isa Int ? hash(param, seed) :
               param isa Program ? hash(length(param.statements), seed) : hash(objectid(param), seed)
    end
    return Computation(op, args, params, seed)
end

same_param(a, b) = a isa Ints && b isa Ints ? a == b : a isa Program && b isa Program ? same_program(a, b) : a === b

function same_program(a::Program, b::Program)
    same(s::Statement, t::Statement) =
        s.type == t.type && isequal(Computation(s.op, s.args, s.params), Computation(t.op, t.args, t.params))
    return a === b || (a.output == b.output && length(a.statements) == length(b.statements) &&
                       all(i -> same(a.statements[i], b.statements[i]), eachindex(a.statements)))
end

function Base.isequal(a::Computation, b::Computation)
    a.hash == b.hash && a.op === b.op && a.args == b.args || return false
    return all(i -> same_param(a.params[i], b.params[i]), eachindex(a.params))
end

Base.hash(c::Computation, seed::UInt) = c.hash ⊻ seed

"A program under construction. Statements are simplified and shared as they are added."
mutable struct Builder
    const statements::Vector{Statement}
    const known::Dict{Computation,Int}
    "The user's line that new statements are charged to."
    source::Source
    in_rule::Bool
end
Builder() = Builder(Statement[], Dict{Computation,Int}(), NO_SOURCE, false)

"A value in a program under construction: a statement, or a symbolic zero if `id == ZERO`."
struct Traced
    builder::Builder
    id::Int
    type::IRType
end

shape_of(x::Traced) = (x.type::ArrayType).shape
dtype_of(x::Traced) = (x.type::ArrayType).dtype
rank_of(x::Traced) = length(shape_of(x))
is_complex(x::Traced) = real_dtype(dtype_of(x)) !== dtype_of(x)
element_types(x::Traced) = (x.type::TupleType).elements

op_of(x::Traced) = x.id == ZERO ? :zero : x.builder.statements[x.id].op
params_of(x::Traced) = x.builder.statements[x.id].params

"The operand at `position` of the statement that computes `x`."
function operand(x::Traced, position::Int)
    id = x.builder.statements[x.id].args[position]
    type = id == ZERO ? element_types(x)[position] : x.builder.statements[id].type
    return Traced(x.builder, id, type)
end

function input(builder::Builder, type::IRType)
    push!(builder.statements, Statement(:input, Int[], Any[], type, builder.source))
    return Traced(builder, length(builder.statements), type)
end

function literal(builder::Builder, dtype::DataType, value::Real)
    real_dtype(dtype) === dtype || return cast(literal(builder, real_dtype(dtype), value), dtype)
    return emit(builder, :literal, Traced[], Any[dtype, typeof(value) === dtype ? value : convert(dtype, value)])
end

symbolic_zero(builder::Builder, type::IRType) = Traced(builder, ZERO, type)
zeros_like(x::Traced, shape::Ints=shape_of(x)) =
    symbolic_zero(x.builder, with_shape(x.type::ArrayType, shape))

"`x` as a statement, even if it is a symbolic zero."
function instantiate(x::Traced)
    x.id == ZERO || return x
    type = x.type
    if type isa TupleType
        return make_tuple(x.builder, Traced[symbolic_zero(x.builder, t) for t in type.elements])
    end
    return broadcast_to(literal(x.builder, type.dtype, 0), type.shape)
end

"""
The forms that products take inside a rule, in which zero times anything is zero. An element
that the result does not depend on then contributes no NaN, whoever wrote the rule.
"""
const CHAIN_RULE_FORMS =
    Dict(:multiply => :chain_multiply, :divide => :chain_divide, :matmul => :chain_matmul)

"Apply a primitive on behalf of Julia code, such as a rule."
function apply(op::Symbol, args::Vector{Traced}, params::Vector{Any})
    builder = first(args).builder
    return emit(builder, builder.in_rule ? get(CHAIN_RULE_FORMS, op, op) : op, args, params)
end

"Add exactly `op(args...; params...)`, or something simpler with the same value and derivatives."
function emit(builder::Builder, op::Symbol, args::Vector{Traced}, params::Vector{Any}=NO_PARAMS)::Traced
    return emit(builder, op, args, params, result_type(op, IRType[arg.type for arg in args], params))
end

const NO_PARAMS = Any[]

"The same, where the `type` of the result is known."
function emit(builder::Builder, op::Symbol, args::Vector{Traced}, params::Vector{Any}, @nospecialize(type::IRType))::Traced
    if op !== :tuple && any(arg -> arg.id == ZERO, args)
        args = map(instantiate, args)
    end
    simpler = simplify(builder, op, args, params, type)
    simpler === nothing || return simpler
    ids = Int[arg.id for arg in args]
    # The ids of a tuple do not determine its type when one of them is ZERO.
    next = length(builder.statements) + 1
    id = ZERO in ids ? next : get!(builder.known, Computation(op, ids, params), next)
    id == next && push!(builder.statements, Statement(op, ids, params, type, builder.source))
    return Traced(builder, id, type)
end

"Add the statements of `program`, applied to `inputs`. Returns the value of each statement."
function replay!(builder::Builder, program::Program, inputs::Vector{Traced})
    values = Vector{Traced}(undef, length(program.statements))
    caller, inputs_read, keeps_types = builder.source, 0, true
    for (position, statement) in enumerate(program.statements)
        builder.source = statement.source
        values[position] = if statement.op === :input
            keeps_types &= inputs[inputs_read+=1].type == statement.type
            inputs[inputs_read]
        else
            (; op, params, type), args = statement, operands(builder, statement, values)
            keeps_types ? emit(builder, op, args, params, type) : emit(builder, op, args, params)
        end
    end
    builder.source = caller
    return values
end

function operands(builder::Builder, statement::Statement, values::Vector{Traced})
    return Traced[
        id == ZERO ? symbolic_zero(builder, (statement.type::TupleType).elements[i]) : values[id]
        for (i, id) in enumerate(statement.args)
    ]
end

"Add the statements of `program`, applied to `inputs`, and return its output."
function inline!(builder::Builder, program::Program, inputs::Vector{Traced})
    values = replay!(builder, program, inputs)
    program.output == ZERO && return symbolic_zero(builder, program.output_type)
    return values[program.output]
end
