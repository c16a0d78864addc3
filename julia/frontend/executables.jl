# Running programs on Julia's arrays. Plans are found by the structure of the program.

"A program as a key. Sources count, since errors quote them."
struct Structure
    program::Program
    hash::UInt
end
Structure(program::Program) = Structure(program, structure_hash(program, zero(UInt)))

function structure_hash(program::Program, seed::UInt)
    for (; op, args, params, type) in program.statements
        seed = op === :input ? hash(type, seed) : hash(IR.Computation(op, args, params), seed)
        for param in params
            param isa Program && (seed = structure_hash(param, seed))
        end
    end
    return seed
end

function same_sources(a::Program, b::Program)
    return a === b || all(eachindex(a.statements)) do i
        s, t = a.statements[i], b.statements[i]
        s.source === t.source && all(k -> !(s.params[k] isa Program) || same_sources(s.params[k]::Program, t.params[k]::Program), eachindex(s.params))
    end
end

Base.hash(key::Structure, seed::UInt) = hash(key.hash, seed)
Base.isequal(a::Structure, b::Structure) = a.hash == b.hash && a.program.output_type == b.program.output_type &&
                                           IR.same_program(a.program, b.program) && same_sources(a.program, b.program)

mutable struct Executable
    "The optimised program, from arrays to a tuple of arrays."
    const flat::Program
    const plan::CPU.Plan
    const is_zero::Vector{Bool}
    last_used::Int
end

const MAX_EXECUTABLES = 64

@kwdef mutable struct ExecutableCache
    const entries::Dict{Structure,Executable} = Dict{Structure,Executable}()
    generation::UInt = 0
    uses::Int = 0
end

const EXECUTABLES = ExecutableCache()

"The program that returns the tuple `f(outputs)`, of the arrays that `program` returns."
function with_flat_outputs(f, program::Program)
    builder = Builder()
    inputs = Traced[Transforms.nest!(builder, type, new_inputs(builder, IR.leaf_types(type))) for type in IR.input_types(program)]
    outputs = Transforms.arrays_in!(Traced[], Passes.inline!(builder, program, inputs))
    return Passes.finish(IR.make_tuple(builder, Traced[y.id == ZERO ? y : f(y) for y in outputs]))
end

column_major_strides(type::ArrayType) = reverse(CPU.dense_strides(reverse(type.shape), type.dtype))

function Executable(program::Program)
    flat = with_flat_outputs(identity, program)
    # The executor writes its outputs row-major.
    transposed = Passes.executable_form(with_flat_outputs(reversed_axes, flat))
    plan = CPU.Plan(transposed, Ints[column_major_strides(type) for type in IR.input_types(flat)])
    return Executable(flat, plan, CPU.zero_outputs(transposed), 0)
end

function executable_for(program::Program)
    key, cache = Structure(program), EXECUTABLES
    notice_rule_state()
    @lock CPU.WORKSPACE.lock begin
        generation = CPU.generation()
        cache.generation == generation || empty!(cache.entries)
        cache.generation = generation
        executable = get(cache.entries, key, nothing)
        if executable === nothing
            length(cache.entries) < MAX_EXECUTABLES || delete!(cache.entries, argmin(entry -> entry[2].last_used, cache.entries)[1])
            executable = cache.entries[key] = Executable(program)
        end
        executable.last_used = (cache.uses += 1)
        return executable
    end
end

# The commonest type is worth its own code: for a small program, this is a tenth of a call.
first_address(array)::CPU.Address = array isa Vector{Float64} ? pointer(array) : address_of(first_place(array))

"Run the plan on arrays of the right types and sizes. Each output is a vector, or `nothing` for a symbolic zero."
function run_plan(executable::Executable, inputs::Vector{Any})
    types, bases = IR.output_types(executable.flat), Vector{CPU.Address}(undef, 2 + length(inputs) + count(!, executable.is_zero))
    outputs, at = Vector{Any}(undef, length(types)), 2
    for array in inputs
        bases[at+=1] = first_address(array)
    end
    for i in eachindex(outputs)
        (; dtype, shape) = types[i]::ArrayType
        output = outputs[i] = executable.is_zero[i] ? nothing : dtype === Float64 ? Vector{Float64}(undef, prod(shape)) : new_array(dtype, [prod(shape)])
        output === nothing || (bases[at+=1] = first_address(output))
    end
    GC.@preserve inputs outputs CPU.execute!(executable.plan, bases)
    return outputs
end

function execute(executable::Executable, inputs::Vector{Node})
    given, expected = IRType[node.type for node in inputs], IR.input_types(executable.flat)
    given == expected || throw(ArgumentError("The program takes $(TupleType(expected)), not $(TupleType(given))."))
    return run_plan(executable, Any[node.value for node in inputs])
end

"The arrays that `program` returns, with `nothing` for a symbolic zero. It is recorded if any input is traced."
function apply_program(program::Program, inputs::Vector{Node})
    executable, tape = executable_for(program), tape_for(inputs)
    values, types = execute(executable, inputs), IR.output_types(executable.flat)
    outputs = tape === nothing ? nothing : Passes.outputs_of(tape.builder, executable.flat, Traced[operand_on(tape, node) for node in inputs])
    return Union{Nothing,Node}[
        values[i] === nothing ? nothing : tape === nothing ? constant(values[i], types[i].shape) : node_on(tape, outputs[i], values[i])
        for i in eachindex(values)
    ]
end

zeros_node(type::ArrayType) = constant(zeros(type.dtype, prod(type.shape)), type.shape)

"`apply_program`, with symbolic zeros made arrays."
dense_outputs(program::Program, inputs::Vector{Node}) =
    Node[y === nothing ? zeros_node(type) : y for (y, type) in zip(apply_program(program, inputs), IR.leaf_types(program.output_type))]

"The nodes for `build(builder, xs)`, a vector of arrays in primitives, whose values the executor computes."
function computed(build, inputs::Vector{Node})
    builder = Builder()
    builder.source = (tape = current_tape()) === nothing ? NO_SOURCE : tape.builder.source
    outputs = build(builder, new_inputs(builder, IRType[node.type for node in inputs]))::Vector{Traced}
    return dense_outputs(Passes.finish(IR.make_tuple(builder, outputs)), inputs)
end

with_dtype(node::Node, dtype::DataType) = node.type.dtype === dtype ? node :
    is_live(node) ? only(computed((_, xs) -> [Primitives.cast(xs[1], dtype)], [node])) : constant(convert(Vector{dtype}, node.value), node.type.shape)
