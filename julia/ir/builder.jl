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
               param isa Program ? hash(length(param.statements), seed) :
               param isa Code ? hash(length(param.dtypes), seed) : hash(objectid(param), seed)
    end
    return Computation(op, args, params, seed)
end

same_param(a, b) = a isa Ints && b isa Ints ? a == b : a isa Program && b isa Program ? same_program(a, b) :
                   a isa Code && b isa Code ? same_code(a, b) : a === b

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
types_of(values::Vector{Traced}) = IRType[value.type for value in values]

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

new_inputs(builder::Builder, types::Vector) = Traced[input(builder, type) for type in types]

function literal(builder::Builder, dtype::DataType, value::Real)
    real_dtype(dtype) === dtype || return emit(builder, :cast, [literal(builder, real_dtype(dtype), value)], Any[dtype])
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
    return emit(x.builder, :broadcast_to, [literal(x.builder, type.dtype, 0)], Any[type.shape])
end

make_tuple(builder::Builder, elements::Vector{Traced}) = emit(builder, :tuple, elements)
elements_of(t::Traced) = Traced[emit(t.builder, :getindex, [t], Any[i-1]) for i in eachindex(element_types(t))]

"""
Apply a primitive on behalf of Julia code. Inside a rule, products take their `chain` forms: an
element that the result does not depend on then contributes no NaN, whoever wrote the rule.
"""
function apply(op::Symbol, args::Vector{Traced}, params::Vector{Any})
    builder = first(args).builder
    return emit(builder, builder.in_rule ? something(traits(op).chain, op) : op, args, params)
end

"Add exactly `op(args...; params...)`, or something simpler with the same value and derivatives."
function emit(builder::Builder, op::Symbol, args::Vector{Traced}, params::Vector{Any}=NO_PARAMS)::Traced
    return emit(builder, op, args, params, result_type(op, types_of(args), params))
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

function operands(builder::Builder, statement::Statement, values::Vector{Traced})
    return Traced[
        id == ZERO ? symbolic_zero(builder, (statement.type::TupleType).elements[i]) : values[id]
        for (i, id) in enumerate(statement.args)
    ]
end

"For each primitive, functions of `(builder, args, params, type)` that give a simpler value, or `nothing`."
const REWRITES = Dict{Symbol,Vector{Function}}()

function rewrite(f::Function, ops::Symbol...)
    foreach(op -> push!(get!(REWRITES, op, Function[]), f), ops)
end

function simplify(
    builder::Builder, op::Symbol, args::Vector{Traced}, params::Vector{Any}, @nospecialize(type),
)::Union{Nothing,Traced}
    if is_elementwise(op) && any(arg -> op_of(arg) === :broadcast_to, args)
        # Operands broadcast by themselves, and the result may be computed at a smaller size.
        return emit(builder, :broadcast_to, [emit(builder, op, map(unbroadcast, args), params)], Any[type.shape])
    end
    haskey(REWRITES, op) || return nothing
    for f in REWRITES[op]
        replacement = f(builder, args, params, type)
        replacement === nothing || return replacement
    end
    return nothing
end

unbroadcast(x::Traced) = op_of(x) === :broadcast_to ? operand(x, 1) : x
