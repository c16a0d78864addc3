# Each transform records on a tape of its own. A value from an enclosing tape becomes one more input,
# and when the tape closes its statements are replayed onto the enclosing one.

"The ties that a transform has met, with those inside it. See `ties.jl`."
@kwdef mutable struct Ties
    "Whether that transform is a derivative, which checks them when it ends."
    const is_checked::Bool = false
    "How many steps beside the point every derivative is taken."
    const shift::Int = 0
    "For the first special cases of `iszero` and `isone`, whether to answer as beside the point."
    const skipped::Vector{Bool} = Bool[]
    "The line of the first."
    first::Union{Nothing,Source} = nothing
    "Whether one of them lets go beside the point, so that a replayed program cannot tell it from another."
    is_fleeting::Bool = false
    "Whether the function takes a derivative itself."
    is_nested::Bool = false
    "How many special cases it has met, and how many of them in calls that have ended."
    special_cases::Int = 0
    ended_cases::Int = 0
    "The numbers that each differentiated call with such a special case has returned."
    const results::Vector{Vector{Float64}} = Vector{Float64}[]
end

"What nested traces share: the shadows of what is stored in Julia's memory, and the interpreter's state."
@kwdef mutable struct Session
    "For a mutable struct, a shadow or `nothing` for each field."
    const fields::IdDict{Any,Vector{Any}} = IdDict{Any,Vector{Any}}()
    "The `Storage` of each `Memory` that has shadows."
    const memories::IdDict{Any,Any} = IdDict{Any,Any}()
    const globals::IdDict{GlobalRef,Any} = IdDict{GlobalRef,Any}()
    "By the node of packed LU or QR factors, the node of their matrix, and the pivots or reflectors that go with them."
    const origins::IdDict{Any,Any} = IdDict{Any,Any}()
    "The memories that `unsafe_wrap` has made, which may overlap others."
    const wrapped::Vector{Any} = Any[]
    "The exceptions that are being handled, the last one that was thrown, and the user's lines that this has passed."
    const exceptions::Vector{Any} = Any[]
    thrown::Any = nothing
    thrown_from::Vector{Source} = Source[]
    "Of the scoped values, if interpreted code has set any."
    scope::Any = nothing
    "The innermost `Frame`."
    frame::Any = nothing
    "For each loop, and whether it seemed long, how often it has been passed over since it could not be captured."
    const misses::IdDict{Tuple{Loop,Bool},Int} = IdDict{Tuple{Loop,Bool},Int}()
    "For each loop that has been captured, with its `Target`, the constants that it has had every time."
    const steady::IdDict{Any,IdSet{Any}} = IdDict{Any,IdSet{Any}}()
end

@kwdef mutable struct Tape
    const parent::Union{Nothing,Tape} = current_tape()
    "Whether the program will run on other values."
    const replayed::Bool
    "Whether it only yields a program, and adds nothing to its parent."
    const isolated::Bool = false
    "How many rules are being traced around it."
    const rule_depth::Int = parent === nothing ? 0 : parent.rule_depth
    const ties::Ties = parent === nothing ? Ties() : parent.ties
    const session::Session = parent === nothing ? Session() : parent.session
    const builder::Builder = Builder()
    "The `Node` for each input."
    const operands::Vector{Any} = Any[]
    "The input for each node of another tape, and for each constant number."
    const imported::IdDict{Any,Traced} = IdDict{Any,Traced}()
    "The latest copy of each constant array, by its `objectid`."
    const copies::Dict{UInt,Any} = Dict{UInt,Any}()
    "The inputs that may be differentiated, and for the statements so far whether a gradient reaches them."
    const variables::BitSet = BitSet()
    const varied::Vector{Bool} = Bool[]
    varied_inputs::Int = 0
    "How many loops have been captured on it."
    nests::Int = 0
    is_open::Bool = true
    "What each statement became on the parent."
    forwarded::Union{Nothing,Vector{Traced}} = nothing
    "The first refusal. It is thrown again at the end, should the user's code catch it."
    refusal::Union{Nothing,ProgramError} = nothing
end

"A statement of `tape`, or a constant if there is no tape."
mutable struct Node
    tape::Union{Nothing,Tape}
    id::Int
    const type::ArrayType
    "A copy of the elements in Julia's order, whatever the rank. It is made when another program needs it."
    value::Union{Nothing,Vector}
end

constant(value::Vector, shape::Ints) = Node(nothing, ZERO, ArrayType(element_type(value), shape), value)

Base.deepcopy_internal(node::Node, ::IdDict) = node

holds_floats(node::Node) = IR.holds_floats(node.type)
is_dtype(T) = T isa DataType && haskey(IR.DTYPE_NAMES, T)

current_tape() = get(task_local_storage(), :pyjdiff_tape, nothing)::Union{Nothing,Tape}

"Call `f` as if no trace were open."
function untraced(f, args...)
    previous = current_tape()
    task_local_storage(:pyjdiff_tape, nothing)
    try
        return invokelatest(f, args...)
    finally
        task_local_storage(:pyjdiff_tape, previous)
    end
end

"Whether `node` is part of an open trace. Once its own has ended it joins the enclosing one, if any."
function is_live(node::Node)
    while (tape = node.tape) !== nothing && !tape.is_open
        if tape.forwarded !== nothing
            node.tape, node.id = tape.parent, IR.instantiate(tape.forwarded[node.id]).id
        elseif tape.isolated
            current_tape() === nothing || refuse_expired()
            return false
        else
            node.tape = nothing
        end
    end
    return node.tape !== nothing
end

encloses(outer::Tape, inner::Union{Nothing,Tape}) = inner !== nothing && (inner === outer || encloses(outer, inner.parent))

"The tape for an operation on `nodes`, or `nothing` if they are all constants."
function tape_for(nodes::Vector{Node})
    tape, found = current_tape(), false
    for node in nodes
        is_live(node) || continue
        encloses(node.tape::Tape, tape) || refuse_foreign()
        found = true
    end
    return found ? tape : nothing
end

function new_input(tape::Tape, node::Node)
    push!(tape.operands, node)
    return IR.input(tape.builder, node.type)
end

# Python compares programs with `==`, which is wrong for NaN and -0.0.
@specialize
is_literal(values::Vector{T}) where {T} = T <: Real && !isempty(values) && all(v -> v === values[1], values) &&
                                          values[1] == values[1] && !(iszero(values[1]) && signbit(values[1]))
@nospecialize

is_on(tape::Tape, node::Node) = node.tape === tape || (is_live(node) && node.tape === tape)

"`node` as an operand on `tape`. Unless it is replayed, constants are inputs, so that one plan serves all their values."
function operand_on(tape::Tape, node::Node)::Traced
    is_on(tape, node) && return Traced(tape.builder, node.id, node.type)
    (; dtype, shape), live = node.type, node.tape !== nothing
    live && !encloses(node.tape::Tape, tape) && refuse_foreign()
    if !live && tape.replayed && is_literal(node.value)::Bool
        return Primitives.broadcast_to(IR.literal(tape.builder, dtype, element_at(node.value, 1)), shape)
    end
    key = !live && isempty(shape) ? element_at(node.value, 1) : node
    known = get(tape.imported, key, nothing)
    return known === nothing ? (tape.imported[key] = new_input(tape, node)) : known
end

function node_on(tape::Tape, x::Traced, value::Union{Nothing,Vector}=nothing)
    length(tape.builder.statements) < IR.MAX_TRACE_LENGTH[] || refuse_length()
    x = IR.instantiate(x)
    return Node(tape, x.id, x.type, value)
end

"A node for a new input of `tape`, which is `node`."
function input_node(tape::Tape, node::Node; is_variable::Bool=true)
    x = new_input(tape, node)
    is_variable && push!(tape.variables, x.id)
    return node_on(tape, x, node.value)
end

"Whether a gradient passes back through `op` from a result of this `dtype`. The user may have given a step function a slope."
function passes_gradient(op::Symbol, dtype::DataType)
    dtype <: Inexact || return false
    haskey(IR.PRIMITIVES, op) && IR.traits(op).flat || return true
    return (op === :sign && dtype <: Complex) || op in @lock(CODE_LOCK, code_index()).redefined
end

passes_gradient((; op, type)::Statement) = type isa ArrayType ? passes_gradient(op, type.dtype) : IR.holds_floats(type)

"Whether a derivative that is being taken, or may yet be, passes through `node`."
function has_gradient(node::Node)::Bool
    holds_floats(node) && is_live(node) || return false
    (; varied, builder) = tape = node.tape::Tape
    for id in length(varied)+1:node.id
        (; op, args, type) = builder.statements[id]
        depends = op === :input ? has_gradient(tape.operands[tape.varied_inputs+=1]::Node) | (id in tape.variables) :
                  passes_gradient(builder.statements[id]) && any(arg -> arg != ZERO && varied[arg], args)
        push!(varied, depends && IR.holds_floats(type))
    end
    return varied[node.id]
end

"The program from the operands of `tape` to the tuple of `outputs`."
program_of(tape::Tape, outputs::Vector{Node}) = Passes.finish(IR.make_tuple(tape.builder, Traced[operand_on(tape, node) for node in outputs]))

"Julia code is about to decide on the elements of `node`. A replayed program stops if they differ, and in any other ties are looked for."
function guard!(tape::Tape, node::Node)
    is_live(node) && Primitives.guard(operand_on(tape, node), operand_on(tape, constant(node.value::Vector, node.type.shape)))
    return nothing
end

"Stop a replayed program where any element of `has_failed` is true. See `is_error_check`."
guard_against(has_failed::Traced) =
    Primitives.guard(has_failed .== false, Primitives.broadcast_to(IR.literal(has_failed.builder, Bool, true), shape_of(has_failed)))

"Whether the guard of the statement `tested` is against an error, and not for a branch or a size."
function is_error_check(statements::Vector{Statement}, tested::Statement)
    tested.op === :broadcast_to && return is_error_check(statements, statements[tested.args[1]])
    tested.op === :equal || return false
    other = statements[tested.args[2]]
    return other.op === :literal && other.params[2] === false
end

function close!(tape::Tape)
    tape.is_open = false
    operands = Vector{Node}(tape.operands)
    if !tape.isolated && tape_for(operands) !== nothing
        parent, whole = tape.parent::Tape, Program(tape.builder.statements, ZERO, TupleType(IRType[]))
        tape.forwarded = Passes.replay!(parent.builder, whole, Traced[operand_on(parent, node) for node in operands])
    end
    # A pullback keeps its tape alive.
    foreach(empty!, (tape.builder.statements, tape.builder.known, tape.operands, tape.imported, tape.copies))
    tape.parent === nothing && !tape.isolated && foreach(empty!, (tape.session.fields, tape.session.memories, tape.session.globals, tape.session.origins))
end

"Call `f()` with `tape` open."
function recording_on(f, tape::Tape)
    task_local_storage(:pyjdiff_tape, tape)
    try
        result = f()
        tape.refusal === nothing || throw(tape.refusal)
        return result
    finally
        task_local_storage(:pyjdiff_tape, tape.parent)
        close!(tape)
    end
end
