# Counting the ties in a recorded program: the places where the code compares or chooses, and the two sides are equal.

"Sides this close have ended a search, such as a bisection."
const NEAR = 1e-9

"Each count is that of the exact ties, plus this times that of the near ones."
const NEAR_WEIGHT = 1 << 32

"1 where `a` equals `b`, and `NEAR_WEIGHT` where it nearly does."
function tie_code(a::Traced, b::Traced)
    is_near = abs.(a .- b) .<= NEAR .* min.(abs.(a), abs.(b))
    return ifelse.(a .== b, Primitives.cast(abs.(a) .< Inf, Int64), Primitives.cast(is_near .& (abs.(a) .< Inf), Int64) .* NEAR_WEIGHT)
end

"""
The two sides that are tied if they are equal, for the elementwise `op` of `xs`, of which those that are `varied` are
differentiated; or `nothing`. `exponent` is the last operand, if that is a literal.
"""
function tied_sides(op::Symbol, xs::Vector{Traced}, varied::Vector{Bool}, exponent)
    (; compares, extreme, singular, ties) = IR.traits(op)
    op !== :cast && any(varied) || return nothing
    (compares !== nothing || extreme !== nothing) && return xs[1].id == xs[2].id ? nothing : map(stop_gradient, xs)
    (ties || singular === (0, 0)) && !(op === :power && exponent isa Real && isinteger(exponent)) || return nothing
    size = op === :hypot || op === :arctan2 ? abs.(stop_gradient(xs[1])) .+ abs.(stop_gradient(xs[2])) : stop_gradient(xs[1])
    return [size, IR.literal(size.builder, dtype_of(size), 0)]
end

"`code`, with only one output: the count of ties for each of the `sources`, which this adds to. It is `nothing` if there can be none."
function counting_code(code::Code, varied::Vector{Bool}, sources::Vector{Source})
    is_varied, defined, first = last(dependence(code, varied, true)), IR.definitions(code), length(sources)
    w = Nests.Writer(code.inputs, code.outputs, code.locals, code.dtypes)
    counters = Int[]
    function count!(instruction::IR.Instruction)
        (; op, args, source), builder = instruction, Builder()
        inputs = new_inputs(builder, IRType[ArrayType(code.dtypes[arg], Int[]) for arg in args])
        sides = tied_sides(op, Traced[inputs[findfirst(==(arg), args)::Int] for arg in args], is_varied[args], defined[args[end]].param)
        sides === nothing && return
        position = findfirst(==(source), view(sources, first+1:length(sources)))
        position === nothing && (push!(sources, source); position = length(push!(counters, Nests.new_variable!(w, Int64))))
        Nests.write!(w, :accumulate, counters[position], Nests.inline!(i -> args[i], w, Passes.finish(tie_code(sides...))))
    end
    function copy_block!(block::IR.Instructions)::Nothing
        for instruction in block
            (; op, result, args, array, param, blocks, source) = instruction
            inner = IR.Instructions[Nests.block!(() -> copy_block!(b), w) for b in blocks]
            w.source = source
            # Rounds that add to one count are not apart.
            counts = op === :each && any(i -> i.op === :accumulate && i.array in counters, IR.flattened(inner[1]))
            Nests.add!(w, counts ? :for : op, result, args, array, param, inner)
            haskey(IR.PRIMITIVES, op) && op !== :call && IR.is_elementwise(op) && count!(instruction)
        end
    end
    copy_block!(code.body)
    isempty(counters) && return nothing
    # The old outputs become locals, and so dead code unless a comparison needs them.
    shifted(array::Int) = array > length(code.inputs) ? array + 1 : array
    moved(block::IR.Instructions)::IR.Instructions = IR.Instruction[
        IR.Instruction(i.op, i.result, i.args, shifted(i.array), i.param isa IR.Call ? IR.Call(i.param.program, map(shifted, i.param.arrays)) : i.param,
                       map(moved, i.blocks), i.source) for i in block
    ]
    counting = Nests.Writer(code.inputs, IRType[ArrayType(Int64, [length(counters)])], [code.outputs; w.code.locals], w.code.dtypes)
    append!(counting.code.body, moved(w.code.body))
    for (i, counter) in enumerate(counters)
        Nests.write!(counting, :store, length(code.inputs) + 1, Nests.load!(counting, shifted(counter)), [Nests.literal!(counting, i - 1)])
    end
    return Nests.simplified(counting.code)
end

"""
The program that counts the ties of `program` that involve its first `count` inputs, and the line of each count; or `nothing`.
With `checks_guards`, a decision that the executor would take otherwise, by its rounding, is a tie too.
"""
function counting_program(program::Program, count::Int, checks_guards::Bool)
    statements, varied, inputs = program.statements, Bool[], 0
    may_tie(op::Symbol) = (t = IR.traits(op); t.compares !== nothing || t.extreme !== nothing || t.ties || t.singular === (0, 0) || op === :nest)
    for statement in statements
        depends = statement.op === :input ? (inputs += 1) <= count : any(arg -> arg != ZERO && varied[arg], statement.args)
        push!(varied, depends && passes_gradient(statement))
    end
    is_site(s::Statement) = may_tie(s.op) && s.op !== :cast && any(arg -> varied[arg], s.args)
    any(is_site, statements) || return nothing
    builder, counts, sources = Builder(), Traced[], Source[]
    values = Passes.replay!(builder, program, new_inputs(builder, IR.input_types(program)))
    # Single numbers are compared all at once, which makes a far smaller program.
    lefts, rights, single_sources = Traced[], Traced[], Source[]
    total(x::Traced) = Primitives.reshape(Primitives.reduce_sum(Primitives.cast(x, Int64), collect(0:rank_of(x)-1)), [1])
    for (position, statement) in enumerate(statements)
        (; op, args, params, source) = statement
        builder.source = source
        if op === :guard && checks_guards && !IR.holds_floats(statements[args[1]].type)
            push!(counts, total(values[args[1]] .!= values[args[2]])), push!(sources, source)
        elseif !is_site(statement)
            continue
        elseif op === :nest
            code = counting_code(params[1]::Code, varied[args], sources)
            code === nothing || push!(counts, only(IR.elements_of(emit(builder, :nest, map(stop_gradient, values[args]), Any[code]))))
        elseif IR.traits(op).reduces
            x, y = stop_gradient(values[args[1]]), stop_gradient(values[position])
            push!(counts, max.(total(x .== Primitives.unreduce(y, x, params[1]::Ints)) .- prod(shape_of(y)), 0)), push!(sources, source)
        elseif IR.is_elementwise(op)
            sides = tied_sides(op, values[args], varied[args], Passes.float_fill(values[args[end]]))
            sides === nothing && continue
            if all(x -> rank_of(x) == 0 && !IR.is_complex(x), sides)
                foreach((list, x) -> push!(list, Primitives.reshape(Primitives.cast(x, Float64), [1])), (lefts, rights), sides)
                push!(single_sources, source)
            else
                push!(counts, total(tie_code(sides...))), push!(sources, source)
            end
        end
    end
    isempty(lefts) || pushfirst!(counts, tie_code(joined(lefts, 0), joined(rights, 0)))
    isempty(counts) && return nothing
    return Passes.finish(IR.make_tuple(builder, [joined(counts, 0)]); keep_guards=false), [single_sources; sources]
end
