# `jit`: a function as the programs that it has been traced into, each with what must hold for it to run.

"A program for calls with these `arguments`. It takes their leaves, then the `state`, and then the `constants`."
struct Compiled
    arguments::Tree
    "The types of the leaves and the state."
    types::Vector{ArrayType}
    "What `f` reads and has been seen to change: numbers in a field or a global, and, at position 0, arrays."
    state::Vector{Place}
    constants::Vector{Any}
    executable::Executable
    result::Tree
    "Which leaves and places `f` writes. Their new values follow the result among the outputs."
    written::Ints
    snapshot::Snapshot
    "The `shared_part` of each object of the state."
    state_parts::IdSet{Any}
    "What the functions with rules that it calls can reach, and must leave as it is."
    outside::Snapshot
    generation::UInt
end

"What [`jit`](@ref) returns."
mutable struct Jitted <: Function
    const f::Any
    "The latest first. The vector is replaced and never changed, so other threads may read it."
    @atomic programs::Vector{Compiled}
    @atomic varying::Vector{Place}
    "How many calls in a row have found no program, and why the last one left none."
    misses::Int
    obstacle::String
end

"""
    jit(f) -> f, compiled

A function that gives what `f` gives, from a compiled program. `jit(x -> grad(f, x))` is the fast way to a gradient.

`f` is traced at the first call, and again for other types or sizes, if a branch outside a captured loop goes the other
way, or if a method, a rule or state that it reads has changed. Numbers of that state which keep changing, and arrays which keep
changing in place, become inputs of the program. Writes into them or into array arguments are repeated on each call.
A global that keeps getting a new array is better passed as an argument. The arguments are copied, and so may a result be:
it need not share memory with an argument, with state or with another result, nor be `===` to it.

Printing happens only while `f` is traced, and so do writes to a global that it only assigns or only appends to.
A function that draws random numbers, calls Python, uses a clock, a file or a `ccall`, or sets a field of an argument
runs uncompiled, with a warning after a few calls. So does a derivative at a tie.

```julia-repl
julia> slope = jit(x -> grad(v -> sum(abs2, v), x)[2][1]);

julia> slope([1.0, 2.0])
2-element Vector{Float64}:
 2.0
 4.0
```
"""
jit(f) = Jitted(f, Compiled[], Place[], 0, "")

Base.show(io::IO, jitted::Jitted) = print(io, "jit(", function_name(jitted.f), ")")
Base.show(io::IO, ::MIME"text/plain", jitted::Jitted) = show(io, jitted)

const MAX_PROGRAMS = 16

"After so many calls in a row that found no program, tracing is tried less and less often."
const MAX_MISSES = 8

@noinline (jitted::Jitted)(args...; options...) = call_jitted(jitted, Any[values(options), args...])

"`items` are the keywords and then the other arguments."
function call_jitted(jitted::Jitted, items::Vector{Any})
    notice_rule_state()
    programs, generation = @atomic(jitted.programs), CPU.generation()
    for compiled in programs
        inputs = Any[]
        compiled.generation == generation && gather_all!(inputs, compiled, compiled.arguments.children, items) || continue
        is_unchanged(compiled.snapshot) || (notice_changes!(jitted, compiled.snapshot); continue)
        value = run_compiled(compiled, inputs, items)
        value === DECLINED && continue
        jitted.misses = 0
        compiled === programs[1] || @atomic jitted.programs = [compiled; filter(other -> other !== compiled, programs)]
        return value
    end
    # Any definition, even of a global at the prompt, starts a generation.
    if !isempty(programs) && programs[1].generation != generation
        @atomic jitted.programs = Compiled[]
        jitted.misses = 0
    end
    misses = jitted.misses += 1
    misses == MAX_MISSES && @warn "$jitted is traced anew or runs uncompiled on every call, which is slow: it $(jitted.obstacle)." _file = nothing
    value = misses <= MAX_MISSES || ispow2(misses) ? untraced(compile!, jitted, items) : DECLINED
    return value === DECLINED ? invokelatest(jitted.f, items[2:end]...; items[1]...) : value
end

function gather_all!(inputs::Vector{Any}, compiled::Compiled, trees::Vector{Tree}, items::Vector{Any})
    length(trees) == length(items) || return false
    for i in eachindex(trees)
        gather!(inputs, compiled, trees[i], items[i]) || return false
    end
    return true
end

"Add the leaves of `x` to `inputs`, and return whether it is what `tree` and the program's types say."
function gather!(inputs::Vector{Any}, compiled::Compiled, tree::Tree, x)::Bool
    (; kind, model, children) = tree
    kind === :static && return x === model || (x isa Array && same_elements(x, model))
    if is_leaf(tree)
        (; dtype, shape) = compiled.types[length(inputs)+1]
        kind === :number && return typeof(x) === dtype && (push!(inputs, x isa Float64 ? Float64[x] : boxed(x)); true)
        x isa Array && element_type(x) === dtype || return false
        sizes = getfield(x, :size)
        nfields(sizes) == length(shape) || return false
        for axis in eachindex(shape)
            getfield(sizes, axis)::Int == shape[axis] || return false
        end
        push!(inputs, x)
        return true
    end
    (kind === :tuple || kind === :named || kind === :struct) && return typeof(x) === model && gather_all!(inputs, compiled, children, fields_of(x))
    found, other, parts = branches_of(nothing, x)
    return found === kind && same_model(model, other) && gather_all!(inputs, compiled, children, parts)
end

value_at((; owner, position)::Place) = owner isa GlobalRef ? invokelatest(global_value, owner) : position == 0 ? owner : getfield(owner, position)

"What two values have in common if a write into one shows in the other."
shared_part(x) = x isa Array && is_stored(x) && stored_count(x) > 0 ? memory_of(x) : x

"Whether what the program writes is reached in two ways. It would take the two for separate."
function is_aliased((; written, state, state_parts)::Compiled, inputs::Vector{Any}, leaves::Int, items::Vector{Any})
    for i in written
        part = shared_part(inputs[i])
        i <= leaves && haskey(state_parts, part) && return true
        for j in eachindex(inputs)
            i != j && shared_part(inputs[j]) === part && return true
        end
    end
    any(i -> i > leaves && state[i-leaves].position != 0, written) || return false
    given = Flattening(; takes=is_stored, tape=nothing)
    flatten_all!(given, items)
    return any(i -> i > leaves && haskey(given.containers, state[i-leaves].owner), written)
end

function run_compiled(compiled::Compiled, inputs::Vector{Any}, items::Vector{Any})
    (; state, written, executable), leaves = compiled, length(inputs)
    for place in state
        gather!(inputs, compiled, Tree(place.owner isa Array ? :array : :number, nothing, Tree[]), value_at(place)) || return DECLINED
    end
    isempty(written) || !is_aliased(compiled, inputs, leaves, items) || return DECLINED
    outputs = try
        run_plan(executable, append!(inputs, compiled.constants))
    catch error
        # Tracing again gives the other branch, or Julia's own error.
        error isa Union{InterruptException,OutOfMemoryError} ? rethrow() : return DECLINED
    end
    # The rest of the program would have missed what a function with a rule has stored.
    isempty(compiled.outside.entries) || is_unchanged(compiled.outside) || (undo!(compiled.outside, copy(Random.default_rng())); return DECLINED)
    types = IR.output_types(executable.flat)
    for i in eachindex(outputs)
        outputs[i] === nothing && (outputs[i] = zeros_node(types[i]).value)
    end
    for (i, output) in zip(written, view(outputs, length(outputs)-length(written)+1:length(outputs)))
        (; owner, position) = i <= leaves ? Place(inputs[i], 0) : state[i-leaves]
        owner isa Array ? copy_numbers!(first_place(owner), first_place(output), stored_count(owner)) :
        owner isa GlobalRef ? invokelatest(setglobal!, owner.mod, owner.name, output[1]) : overwrite_field!(owner, position, output[1])
    end
    return result_from(compiled.result, outputs, types, Ref(0))
end

"`assemble`, for speed without all that only a trace needs."
function result_from(tree::Tree, outputs::Vector{Any}, types::Vector{IRType}, taken::Base.RefValue{Int})
    (; kind, model, children) = tree
    kind === :static && return model
    kind === :fresh && return deepcopy(model)
    if is_leaf(tree)
        output, shape = outputs[taken[]+=1], (types[taken[]]::ArrayType).shape
        kind === :number && return output isa Vector{Float64} ? output[1] : element_at(output, 1)
        array = length(shape) == 1 ? output : array_at(first_place(output), shape)
        return model === nothing ? array : BitArray(array)
    end
    parts = Any[result_from(child, outputs, types, taken) for child in children]
    kind === :dict || kind === :list || return new_struct(model, parts)
    return untraced(assemble, Tree(kind, model, Tree[Tree(:static, part, Tree[]) for part in parts]), Any[])
end
