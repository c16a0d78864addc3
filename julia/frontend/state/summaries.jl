# What one method of the user's refers to, read from its lowered code.

const LIBRARIES = IdDict{Module,Bool}()

"Whether `home` is part of Julia or of this package. Any other code is the user's."
function is_library(home::Module)
    root = Base.moduleroot(home)
    (root === Base || root === Core || root === PyJDiff || root === parentmodule(RETURN_TYPE)) && return true
    root === Main && return false
    return @lock CODE_LOCK get!(() -> isdir(joinpath(Sys.STDLIB, String(nameof(root)))), LIBRARIES, root)
end

"The standard libraries whose functions depend on their arguments alone, but for `READS_THE_OUTSIDE`."
const PURE_LIBRARIES = (:Base, :Core, :Compiler, :PyJDiff, :Dates, :LinearAlgebra, :Logging, :Printf, :Random, :SparseArrays, :Statistics, :Test, :Unicode)

const READS_THE_OUTSIDE = Set{Symbol}([
    :time_ns, :now, :today, :Timer, :gensym, :gc_num, :gc_bytes, :gc_time_ns, :gc_live_bytes, :get_world_counter, :get_bool_env,
    :open, :read, :read!, :readbytes!, :readchomp, :readeach, :readline, :readlines, :readuntil, :readavailable, :eachline, :countlines,
    :peek, :eof, :run, :success, :download, :getpid, :task_local_storage, :current_task, :RandomDevice, :EnvDict,
    :eval, :evalfile, :include, :include_string, :EvalInto, :IncludeInto, :cglobal, :llvmcall,
    :unsafe_load, :unsafe_store!, :unsafe_wrap, :unsafe_string, :unsafe_read, :unsafe_pointer_to_objref,
])

"The name that the user knows a function or a type by."
plain_name(name::Core.TypeName) = isdefined(name, :singletonname) ? name.singletonname : name.name

"Whether a library's function or type gives results that its arguments do not determine."
function reads_the_outside(name::Core.TypeName)
    home = name.module
    return home === Base.Libc || home === Base.Filesystem || home === Base.Sys ||
           !(nameof(Base.moduleroot(home)) in PURE_LIBRARIES) || plain_name(name) in READS_THE_OUTSIDE
end

@kwdef mutable struct Summary
    "The global variables that it reads."
    const variables::Vector{GlobalRef} = GlobalRef[]
    "The globals that it only assigns, or only appends to."
    const logs::Vector{GlobalRef} = GlobalRef[]
    "The constants that it names, functions and types among them."
    const constants::Vector{Pair{Any,Symbol}} = Pair{Any,Symbol}[]
    "The name of something that it calls whose result cannot be checked."
    unchecked::Union{Nothing,Symbol} = nothing
    catches::Bool = false
    draws::Bool = false
end

global_value(name::GlobalRef) = isdefinedglobal(name.mod, name.name) ? getglobal(name.mod, name.name) : UNSET

right_side(statement) = Meta.isexpr(statement, :(=)) ? (statement::Expr).args[2] : statement

"What computes the operand `x`."
definition(code::Vector{Any}, x) = x isa Core.SSAValue ? definition(code, code[x.id]) : right_side(x)

"The function and the arguments of `x`, which are none unless it is a call."
call_parts(x) = Meta.isexpr(x, :call) ? (x::Expr).args : Any[]

"The global that `x` names, as in `a` or `Module.a`, or `nothing`."
function global_named(code::Vector{Any}, x)
    x = definition(code, x)
    x isa GlobalRef && return x
    parts = call_parts(x)
    length(parts) >= 3 || return nothing
    f = constant_value(code, parts[1])
    f === getproperty || f === getglobal || f === getfield || f === isdefinedglobal || f === isdefined || return nothing
    return global_in(code, parts)
end

function global_in(code::Vector{Any}, parts::Vector{Any})
    home, name = constant_value(code, parts[2]), constant_value(code, parts[3])
    return home isa Module && name isa Symbol ? GlobalRef(home, name) : nothing
end

function constant_value(code::Vector{Any}, x)
    x = definition(code, x)
    x isa QuoteNode && return x.value
    name = global_named(code, x)
    name === nothing || return isconst(name.mod, name.name) ? global_value(name) : UNSET
    return x isa Union{Expr,Core.SlotNumber} ? UNSET : x
end

const APPENDERS = IdSet{Any}([push!, append!, print, println, write])

function foreach_operand(f, x)
    x isa Expr && return foreach(arg -> foreach_operand(f, arg), x.args)
    x isa Core.GotoIfNot && return foreach_operand(f, x.cond)
    x isa Core.ReturnNode && return foreach_operand(f, x.val)
    f(x)
    return nothing
end

function summarise(code::Vector{Any})
    summary, users = Summary(), Ints[Int[] for _ in code]
    for (i, statement) in enumerate(code)
        foreach_operand(x -> x isa Core.SSAValue && push!(users[x.id], i), statement)
    end
    for (i, statement) in enumerate(code)
        statement isa Core.EnterNode && (summary.catches = true)
        # `Threads.@threads` asks whether it is nested.
        Meta.isexpr(right_side(statement), :foreigncall) && right_side(statement).args[1] !== QuoteNode(:jl_in_threaded_region) &&
            (summary.unchecked = :ccall)
        parts = call_parts(right_side(statement))
        isempty(parts) || note_call!(summary, code, parts)
        name = statement isa Core.SSAValue ? nothing : global_named(code, statement)
        name === nothing || note_use!(summary, code, users, i, name)
        statement isa GlobalRef || foreach_operand(x -> note_operand!(summary, x), statement)
    end
    return summary
end

function note_call!(summary::Summary, code::Vector{Any}, parts::Vector{Any})
    f, args = constant_value(code, parts[1]), parts[2:end]
    if (f === setglobal! || f === setproperty!) && length(args) >= 3
        target = global_in(code, parts)
        target === nothing || push!(summary.logs, target)
    elseif (f === getglobal || f === getfield || f === getproperty) && length(args) >= 2 && constant_value(code, args[1]) isa Module
        global_in(code, parts) === nothing && (summary.unchecked = :getglobal)
    elseif f === Random.seed! && length(args) < 2
        summary.unchecked = :seed!
    elseif f isa Type && f <: AbstractRNG && f !== Random.TaskLocalRNG && all(arg -> constant_value(code, arg) === nothing, args)
        summary.unchecked = nameof(f)::Symbol  # the system seeds it
    end
    return nothing
end

"Statement `i` is the value of the global `name`."
function note_use!(summary::Summary, code::Vector{Any}, users::Vector{Ints}, i::Int, name::GlobalRef)
    value, is_stored = constant_value(code, name), Meta.isexpr(code[i], :(=))
    function appends(user::Int)
        parts = call_parts(code[user])
        return length(parts) > 2 && parts[2] === Core.SSAValue(i) && constant_value(code, parts[1]) in APPENDERS && isempty(users[user])
    end
    names_global(user::Int) = (parts = call_parts(right_side(code[user])); length(parts) > 2 && global_in(code, parts) !== nothing)
    if value isa Module
        is_library(value) || (!is_stored && all(names_global, users[i])) || (summary.unchecked = :getglobal)
    elseif !is_stored && !isempty(users[i]) && all(appends, users[i])
        push!(summary.logs, name)
    else
        note_global!(summary, name)
    end
    return nothing
end

function note_global!(summary::Summary, name::GlobalRef)
    value = global_value(name)
    if !(value isa Unset) && is_library(Base.binding_module(name.mod, name.name))
        value isa Union{Function,Type,Base.EnvDict} && push!(summary.constants, Pair{Any,Symbol}(value, name.name))
        value isa Function && parentmodule(value) === Random && (summary.draws = true)
        (value === rand || value === randn) && (summary.draws = true)
    elseif isconst(name.mod, name.name)
        value isa Module || push!(summary.constants, Pair{Any,Symbol}(value, name.name))
    else
        push!(summary.variables, name)
    end
    return nothing
end

function note_operand!(summary::Summary, x)
    x isa QuoteNode && (x = x.value)
    if x isa GlobalRef
        note_global!(summary, x)
    elseif !(x isa Union{Core.SSAValue,Core.SlotNumber,Core.GotoNode,Core.NewvarNode,Core.EnterNode,Module,Threads.Atomic})  # `@info` holds the last two
        push!(summary.constants, Pair{Any,Symbol}(x, :constant))
    end
    return nothing
end

"Count each name in the syntax `x` as a global of `home`, for code that has not been lowered."
function note_syntax!(summary::Summary, home::Module, x)
    name = syntax_global(home, x)
    if name !== nothing
        isdefinedglobal(name.mod, name.name) && note_global!(summary, name)
        name.name === :ccall && (summary.unchecked = :ccall)
    elseif x isa Expr
        x.head === :foreigncall && (summary.unchecked = :ccall)
        foreach(arg -> note_syntax!(summary, home, arg), x.args)
    end
    return summary
end

function syntax_global(home::Module, x)
    x isa Symbol && return GlobalRef(home, x)
    x isa GlobalRef && return x
    x isa Expr && x.head === :. && length(x.args) == 2 && x.args[2] isa QuoteNode || return nothing
    outer, name = syntax_global(home, x.args[1]), (x.args[2]::QuoteNode).value
    inner = outer === nothing ? nothing : global_value(outer::GlobalRef)
    return inner isa Module && name isa Symbol ? GlobalRef(inner, name) : nothing
end

function summarise(method::Method)
    is_generated(method) || return summarise(lowered_code(method).code)
    # A generated function quotes what it will do.
    summary, generator = Summary(), method.generator
    generator isa Core.GeneratedFunctionStub || return Summary(; unchecked=method.name)
    for source in methods(generator.gen), statement in lowered_code(source).code
        foreach_operand(x -> x isa QuoteNode && note_syntax!(summary, method.module, x.value), statement)
    end
    return summary
end
