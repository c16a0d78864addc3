# A view, a structured or a sparse matrix, or any other array that only stores its elements, is one leaf with a
# dense gradient. The function must still get one of that very type. Where each element is stored is found by
# numbering the floats that the array holds, and seeing where the numbers turn up.

is_stored_float(x) = is_stored(x) && type_of(x) <: Union{Inexact,Array{<:Inexact}}

"Below this, a number stands for a zero or a one that is not stored."
const FIRST_NUMBER = 2

"A copy of the array with this `tree`, whose `stored` floats are numbered and then multiplied by `factor`, and an imaginary part of 1."
function numbered_elements(tree::Tree, stored::Vector{Any}, factor::Float64)
    leaves, next = Any[], FIRST_NUMBER
    for x in stored
        numbers = factor .* (next:next+length(x)-1) .+ (eltype(x) <: Complex ? 1im : 0)
        push!(leaves, x isa Number ? convert(typeof(x), numbers[1]) : convert(typeof(x), reshape(collect(numbers), size(x))))
        next += length(x)
    end
    return convert(Vector{ComplexF64}, vec(collect(assemble(tree, leaves))))::Vector{ComplexF64}
end

"""
Whether each element of the plain `array` is a float that it stores, or a zero or a one. That of a range is not.
An array of the user's must also show all its floats, since the others would get no gradient.
"""
function is_rebuildable(array)::Bool
    (array isa AbstractRange || Base.has_offset_axes(array)) && return false
    (array isa Memory || is_whole(typeof(array))) && return true
    return untraced() do
        stored, tree = flatten(array, is_stored_float)
        first, second = try
            numbered_elements(tree, stored, 1.0), numbered_elements(tree, stored, -0.5)
        catch error
            error isa InterruptException ? rethrow() : return false
        end
        # The real part that each number stands for, from 0 on.
        reals = foldl((all, x) -> append!(all, real(x)), stored; init=[0.0, 1.0])
        actual, is_shown = convert(Vector{ComplexF64}, vec(collect(array)))::Vector{ComplexF64}, falses(length(reals))
        for (a, b, element) in zip(first, second, actual)
            isinteger(a.re) && 0 <= a.re < length(reals) && (a.re < FIRST_NUMBER ? a == b : a.re == -2b.re) || return false
            reals[Int(a.re)+1] === element.re || reals[Int(a.re)+1] == element.re || return false
            is_shown[Int(a.re)+1] = true
        end
        is_library(typeof(array).name.module) || all(is_shown[FIRST_NUMBER+1:end])
    end
end

"Fix the indices and the other integers of the wrapped `array`, which those that are made like it will keep."
function fix_structure!(tape::Tape, array)
    tape.replayed && foreach(x -> is_stored_float(x) || fix!(tape, nodes_in(tape, Any[x]), ""), flatten(array, is_stored)[1])
    return nothing
end

"Whether two wrapped arrays have their elements in the same places."
same_structure(a, b) = same_layout(flatten(a, is_stored_float)[2], flatten(b, is_stored_float)[2])

"""
A new array of the type and the structure of `model`, with the elements of `node`. One that is stored for several is
their mean. The floats that it does not show are those of `model`, and are traced like them if that `is_current`.
"""
function array_like(model, node::Node, is_current::Bool)
    tape = current_tape()
    model isa BitArray && return is_live(node) ? tracked(tape::Tape, BitArray(shaped(node)), operand_on(tape, node)) : BitArray(shaped(node))
    model isa Memory && return memory_of(value_of(node, false))
    stored, tree = untraced(flatten, deepcopy(model), is_stored_float)
    shapes, dtype = Ints[shape_vector(x) for x in stored], node.type.dtype
    count = sum(prod, shapes; init=0)
    count + FIRST_NUMBER < maxintfloat(IR.real_dtype(dtype)) || throw(ArgumentError("A $(typeof(model)) this large must be passed through `collect`."))
    numbers = untraced(numbered_elements, tree, stored, 1.0)::Vector{ComplexF64}
    positions = findall(z -> z.re >= FIRST_NUMBER, numbers)
    slots, uses = Int[numbers[i].re - FIRST_NUMBER for i in positions], zeros(Int, count)
    foreach(slot -> uses[slot+1] += 1, slots)
    old = foldl(append!, stored; init=new_array(dtype, [0]))
    constants = Node[constant(v, [length(v)]) for v in (positions .- 1, slots, Bool[numbers[i].im < 0 for i in positions], uses, old)]
    if is_current && tape !== nothing && 0 in uses && holds_shadows(tape, Any[model])
        parts = Traced[Primitives.cast(flat(traced(tape, x)), dtype) for x in flatten(model, is_stored_float)[1]]
        constants[end] = node_on(tape, joined(parts, 0), old)
    end
    nodes = computed(Node[node; constants]) do builder, (x, positions, slots, is_conjugate, uses, old)
        taken = Primitives.gather(flat(x), IR.make_tuple(builder, [positions]))
        sums = Primitives.scatter_add(IR.zeros_like(old), IR.make_tuple(builder, [slots]), ifelse.(is_conjugate, Primitives.conjugated(taken), taken))
        all, starts = ifelse.(uses .== 0, old, sums ./ Primitives.cast(max.(uses, 1), dtype_of(old))), cumsum([0; map(prod, shapes)])
        Traced[reshaped(Primitives.slice(all, [starts[i]], [1], [prod(shapes[i])]), shapes[i]) for i in eachindex(shapes)]
    end
    return assemble(tree, leaf_values(tree, nodes))
end
