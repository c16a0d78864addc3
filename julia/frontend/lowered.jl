# Methods, and their lowered code in the form that the interpreter runs. With `state/summaries.jl`, this is
# all that depends on the compiler's internals.

"Stands for the value of a variable, a field or an element that has none."
struct Unset end
const UNSET = Unset()

"A loop, from its `head` to the `last` step that jumps back there."
mutable struct Loop
    const head::Int
    last::Int
    "In a `for` loop, the step that calls `iterate` for the next round; otherwise 0."
    latch::Int
end

"One statement. `args` are registers, and its value goes to the register `result` and to any `slot`."
@kwdef mutable struct Step
    const op::Symbol
    const result::Int
    const slot::Int = 0
    const args::Ints = Int[]
    const jump::Int = 0
    const detail::Any = nothing
    source::Source = NO_SOURCE
    "Whether a jump leads here, and the loop that starts here."
    is_label::Bool = false
    loop::Union{Nothing,Loop} = nothing
    "The `Target` of its last call."
    target::Any = nothing
end

"The code of a method. Its registers are the slots, the statements, the static parameters and the constants."
mutable struct Body
    const method::Method
    const is_users::Bool
    const steps::Vector{Step}
    "As they are when a call starts."
    const registers::Vector{Any}
    const slot_names::Vector{Symbol}
    const arguments::Int
    const has_rest::Bool
    "Whether it has no loop, no `try` and no foreign call, and so is quick to interpret."
    is_simple::Bool
    "For each step, the registers that may be read from there on."
    live::Union{Nothing,Vector{BitSet}}
end

first_parameter(body::Body) = length(body.slot_names) + length(body.steps) + 1

"Whether it holds LLVM's own code, which only the compiler can run."
needs_compiler(body::Body) = any(i -> body.registers[i] === Core.Intrinsics.llvmcall, eachindex(body.registers))

"The method for a `signature`, with its static parameters, or `nothing`."
matching_method(signature) = Base._which(signature; world=Base.tls_world_age(), raise=false)::Union{Nothing,Core.MethodMatch}

"The same for a call through `invoke`, of a `method` that may not be the closest."
function match_of(method::Method, signature)
    types, parameters = ccall(:jl_type_intersection_with_env, Any, (Any, Any), signature, method.sig)::Core.SimpleVector
    return Core.MethodMatch(types, parameters, method, true)
end

methods_matching(signature) =
    Method[(match::Core.MethodMatch).method for match in Base._methods_by_ftype(signature, -1, Base.get_world_counter())::Vector{Any}]

"Whether Julia has machine code for the call, so that making it compiles nothing."
function is_compiled(match::Core.MethodMatch)
    instance = Base.specialize_method(match; preexisting=true)
    code = instance !== nothing && isdefined(instance, :cache) ? instance.cache : nothing
    while code isa Core.CodeInstance
        code.invoke != C_NULL && code.max_world == typemax(UInt) && return true
        code = isdefined(code, :next) ? code.next : nothing
    end
    return false
end

"Whether the call always gives the same for the same arguments, and does nothing else."
is_foldable(signature) = Core.Compiler.is_foldable(Base.infer_effects(signature))::Bool

const RETURN_TYPE = Core.Compiler.return_type

is_generated(method::Method) = isdefined(method, :generator)
lowered_code(method::Method) = Base.uncompressed_ast(method)::Core.CodeInfo

"The code that runs for `match`, or `nothing` if its generator fails."
function body_of(match::Core.MethodMatch)
    method = match.method
    info = is_generated(method) ? Core.Compiler.retrieve_code_info(Base.specialize_method(match), Base.tls_world_age()) : lowered_code(method)
    info isa Core.CodeInfo || return nothing
    registers = fill!(Vector{Any}(undef, length(info.slotnames) + length(info.code) + length(match.sparams)), UNSET)
    body = Body(method, is_users(method), Vector{Step}(undef, length(info.code)), registers, info.slotnames, info.nargs, info.isva, true, nothing)
    source = Source(String(info.debuginfo.def isa Symbol && !is_generated(method) ? info.debuginfo.def : method.file), method.line)
    for pc in eachindex(info.code)
        step = body.steps[pc] = step_of(body, length(info.slotnames) + pc, info.code[pc])
        line = body.is_users && !is_generated(method) ? Int(Base.IRShow.getdebugidx(info.debuginfo, pc)[1]) : 0
        step.source = source = line > 0 ? Source(source.file, line) : source
    end
    find_loops!(body)
    return body
end

"An operand that is read when it is used: a global variable, or the call that names a foreign function."
struct Late
    subject::Union{GlobalRef,Ints}
end

is_constant(name::GlobalRef) = isdefinedglobal(name.mod, name.name) && isconst(name.mod, name.name)

function register_of(body::Body, x)::Int
    x isa Core.SlotNumber && return x.id
    x isa Core.SSAValue && return length(body.slot_names) + x.id
    if x isa Expr
        x.head === :static_parameter && return first_parameter(body) + x.args[1]::Int - 1
        # Bounds are checked even under `@inbounds`, as with `--check-bounds=yes`.
        x = x.head === :boundscheck ? true : Late(registers_of(body, x.args))
    elseif x isa GlobalRef
        x = is_constant(x) ? getglobal(x.mod, x.name) : Late(x)
    elseif x isa QuoteNode
        x = x.value
    end
    return length(push!(body.registers, x))
end

registers_of(body::Body, operands::Vector{Any}) = Int[register_of(body, operands[i]) for i in eachindex(operands)]

const IGNORED = (:meta, :inbounds, :inline, :noinline, :loopinfo, :gc_preserve_begin, :gc_preserve_end, :aliasscope, :popaliasscope,
                 :code_coverage_effect, :purity, :latestworld, :global, :globaldecl)

"What a foreign call has besides its name and its arguments."
struct ForeignSignature
    result::Any
    arguments::Core.SimpleVector
    required::Int
    convention::Any
end

function step_of(body::Body, result::Int, x)::Step
    slot = 0
    if x isa Expr && x.head === :(=)
        slot, x = (x.args[1]::Core.SlotNumber).id, x.args[2]
    end
    x isa Core.GotoNode && return Step(; op=:goto, result, jump=x.label)
    x isa Core.GotoIfNot && return Step(; op=:branch, result, args=[register_of(body, x.cond)], jump=x.dest)
    x isa Core.ReturnNode && return Step(; op=:return, result, args=[register_of(body, x.val)])
    x isa Core.NewvarNode && return Step(; op=:unset, result, slot=x.slot.id)
    if x isa Core.EnterNode
        body.is_simple = false
        return Step(; op=:enter, result, args=isdefined(x, :scope) ? [register_of(body, x.scope)] : Int[], jump=x.catch_dest)
    end
    if !(x isa Expr) || x.head === :static_parameter || x.head === :boundscheck
        from = register_of(body, x)
        (slot != 0 || body.registers[from] isa Union{Unset,Late}) && return Step(; op=:copy, result, slot, args=[from])
        body.registers[result] = body.registers[from]
        return Step(; op=:skip, result)
    end
    head, args = x.head, x.args
    head in IGNORED && (body.registers[result] = nothing; return Step(; op=:skip, result))
    head === :leave && return Step(; op=:leave, result, args=registers_of(body, filter(!isnothing, args)))
    head === :copyast && return Step(; op=:call, result, slot, args=registers_of(body, Any[copy_syntax, args[1]]))
    head in (:call, :new, :splatnew, :isdefined, :the_exception, :pop_exception) && return Step(; op=head, result, slot, args=registers_of(body, args))
    body.is_simple = false
    head === :foreigncall || return Step(; op=:unknown, result, slot, detail=head)
    detail = ForeignSignature(args[2], args[3], args[4], args[5])
    return Step(; op=:foreigncall, result, slot, args=registers_of(body, Any[args[1], args[6:end]...]), detail)
end

copy_syntax(x) = x isa Expr ? copy(x) : x

function find_loops!(body::Body)
    (; steps, registers) = body
    for (pc, (; op, jump)) in enumerate(steps)
        jump == 0 && continue
        head = steps[jump]
        head.is_label = true
        jump <= pc && op !== :enter || continue
        body.is_simple = false
        latch = steps[max(pc - 5, 1)]
        # Only lowering itself can make a variable with no name.
        is_for = head.loop === nothing && pc - 5 > jump && latch.op === :call && length(latch.args) == 3 && registers[latch.args[1]] === iterate &&
                 latch.slot != 0 && body.slot_names[latch.slot] === Symbol("") && steps[pc-1].jump == pc + 1
        head.loop = Loop(jump, pc, is_for ? pc - 5 : 0)
        latch.is_label |= is_for
    end
end

"The registers that may be read from step `pc` on, before they are written, unless an exception is thrown."
function live_at(body::Body, pc::Int)::BitSet
    body.live === nothing || return body.live[pc]
    (; steps), has_changed, entries = body, true, findall(step -> step.op === :enter, body.steps)
    live = BitSet[BitSet() for _ in 0:length(steps)]
    while has_changed
        has_changed = false
        for at in reverse(eachindex(steps))
            (; op, result, slot, args, jump) = steps[at]
            found = op === :goto || op === :return ? BitSet() : copy(live[at+1])
            jump == 0 || union!(found, live[jump])
            # A handler may read what the steps of its `try` have written so far.
            foreach(entry -> entry < at < steps[entry].jump && union!(found, live[steps[entry].jump]), entries)
            delete!(delete!(found, result), slot)
            foreach(arg -> body.registers[arg] isa Unset && arg < first_parameter(body) && push!(found, arg), args)
            has_changed |= found != live[at]
            live[at] = found
        end
    end
    body.live = live
    return live[pc]
end

"A function of the arguments that makes a foreign call. If its `name` is a pointer, that comes first."
function foreign_function(name, signature::ForeignSignature, match::Core.MethodMatch)
    parameters = collect(Any, match.sparams)
    closed(T) = isempty(parameters) ? T : ccall(:jl_instantiate_type_in_env, Any, (Any, Any, Ptr{Any}), T, match.method.sig, parameters)
    types = Any[closed(T) for T in signature.arguments]
    names = Symbol[Symbol(:x, i) for i in eachindex(types)]
    callee = name isa Ptr ? :pointer : QuoteNode(name)
    call = Expr(:foreigncall, callee, closed(signature.result), Core.svec(types...), signature.required, signature.convention, names...)
    return @lock CPU.WORKSPACE.lock CPU.evaluate_for_kernel(:(function $(gensym(:foreign))(pointer, $(names...)) $call end))
end

# Call `f` with `scope` for the scoped values.
@eval in_scope(scope, f, args::Vector{Any}) = $(Expr(:tryfinally, :(f(args...)), nothing, :scope))

"A struct with these `fields`. No constructor runs."
new_struct(T::DataType, fields::Vector{Any}) = ccall(:jl_new_structv, Any, (Any, Ptr{Any}, UInt32), T, fields, length(fields))
blank_struct(T::DataType) = ccall(:jl_new_struct_uninit, Any, (Any,), T)

"Set a field, even a constant one."
overwrite_field!(x, i::Int, value) = ccall(:jl_set_nth_field, Cvoid, (Any, Csize_t, Any), x, i - 1, value)
