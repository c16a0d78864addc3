# All the code and the state of the user's that a call can reach. Types are not inferred, so a
# function counts with all of its methods, and a struct with all that name it.

"The methods of the user's that belong to a function or a struct."
struct MethodGroup
    methods::Vector{Method}
    summaries::Vector{Summary}
end

"What is known of the user's code in one `generation`."
@kwdef mutable struct CodeIndex
    const generation::UInt = 0
    const groups::IdDict{Core.TypeName,MethodGroup} = IdDict{Core.TypeName,MethodGroup}()
    "By function, the methods that hold its rules."
    const rules::IdDict{Core.TypeName,MethodGroup} = IdDict{Core.TypeName,MethodGroup}()
    "The primitives that have a rule of the user's."
    const redefined::Set{Symbol} = Set{Symbol}()
    "By struct, its constructors, its calls and the methods of libraries' functions that name it."
    by_struct::Union{Nothing,IdDict{Core.TypeName,Vector{Method}}} = nothing
    "By function or struct, whether its code can reach no state."
    const is_closed::IdDict{Core.TypeName,Bool} = IdDict{Core.TypeName,Bool}()
    "The `Target` of each signature, and the `Body` of each method that is not generated."
    const targets::IdDict{Any,Any} = IdDict{Any,Any}()
    const bodies::IdDict{Method,Body} = IdDict{Method,Body}()
end

const CODE_INDEX = Ref(CodeIndex())
const CODE_LOCK = ReentrantLock()

is_users(method::Method) = !is_library(method.module)
parameters_of(method::Method) = collect(Any, (Base.unwrap_unionall(method.sig)::DataType).parameters)
is_function_name(name::Core.TypeName) = startswith(String(name.name), '#')

"The user's rules for primitives."
primitive_rules() = filter!(is_users, methods_matching(Tuple{typeof(Primitives.gradient_rule),Vararg{Any}}))

function code_index()
    generation = CPU.generation()
    CODE_INDEX[].generation == generation && return CODE_INDEX[]
    index = CodeIndex(; generation)
    for method in filter!(is_users, methods_matching(Tuple{typeof(user_rule),Vararg{Any}})), name in names_in!(Core.TypeName[], parameters_of(method)[2])
        group = get!(() -> MethodGroup(Method[], Summary[]), index.rules, name)
        push!(group.methods, method)
        push!(group.summaries, summarise(method))
    end
    for method in primitive_rules(), primitive in values(IR.PRIMITIVES)
        parameters_of(method)[2] === typeof(primitive.func) && push!(index.redefined, primitive.name)
    end
    return CODE_INDEX[] = index
end

"Add the names of the type `T` and of its parameters."
function names_in!(found::Vector{Core.TypeName}, T, depth::Int=0)::Vector{Core.TypeName}
    depth < 16 || return found
    T isa TypeVar && return names_in!(found, T.ub, depth + 1)
    T isa Core.TypeofVararg && return isdefined(T, :T) ? names_in!(found, T.T, depth + 1) : found
    T isa UnionAll && return names_in!(found, T.body, depth)
    T isa Union && return names_in!(names_in!(found, T.a, depth), T.b, depth)
    T isa DataType || return found
    T.name === Type.body.name || push!(found, T.name)
    for parameter in T.parameters
        names_in!(found, parameter, depth + 1)
    end
    return found
end

function methods_by_struct()
    found = IdDict{Core.TypeName,Vector{Method}}()
    is_users_function(name::Core.TypeName) = is_function_name(name) && !is_library(name.module)
    Base.visit(Core.methodtable) do method::Method
        is_users(method) || return
        parameters = parameters_of(method)
        callee = names_in!(Core.TypeName[], parameters[parameters[1] === typeof(Core.kwcall) && length(parameters) > 2 ? 3 : 1])
        (isempty(callee) || is_users_function(callee[1]) || parameters[1] === typeof(user_rule)) && return
        for name in unique!(names_in!(Core.TypeName[], method.sig))
            is_library(name.module) || push!(get!(Vector{Method}, found, name), method)
        end
    end
    return found
end

function method_group(index::CodeIndex, name::Core.TypeName)
    return get!(index.groups, name) do
        if is_function_name(name)
            methods = filter!(is_users, methods_matching(Tuple{name.wrapper,Vararg{Any}}))
            append!(methods, filter!(is_users, methods_matching(Tuple{typeof(Core.kwcall),NamedTuple,name.wrapper,Vararg{Any}})))
        else
            index.by_struct === nothing && (index.by_struct = methods_by_struct())
            methods = get(Vector{Method}, index.by_struct::IdDict{Core.TypeName,Vector{Method}}, name)
        end
        MethodGroup(methods, Summary[summarise(method) for method in methods])
    end
end

"Something that cannot be checked, the method that calls it, and whether only a function with a rule leads there."
struct Unchecked
    name::Symbol
    method::Union{Nothing,Method}
    is_behind_rule::Bool
end

"What one call can reach, and the work list of the search for it."
@kwdef mutable struct Reach
    const index::CodeIndex
    const variables::Vector{GlobalRef} = GlobalRef[]
    const logs::Vector{GlobalRef} = GlobalRef[]
    "The mutable objects, each with the name that it was reached by."
    const objects::Vector{Pair{Any,Symbol}} = Pair{Any,Symbol}[]
    const unchecked::Vector{Unchecked} = Unchecked[]
    const pointers::Vector{Ptr{Cvoid}} = Ptr{Cvoid}[]
    "Whether it holds traced values that are in no field or element, or calls Python, which may."
    hides_values::Bool = false
    catches::Bool = false
    draws::Bool = false
    const seen::IdSet{Any} = IdSet{Any}()
    const pending::Vector{Pair{Any,Symbol}} = Pair{Any,Symbol}[]
    "The functions with rules, which are put off until all else has been seen."
    const with_rules::Vector{Core.TypeName} = Core.TypeName[]
    is_behind_rule::Bool = false
end

"The name of the state that is reached from the function itself or an argument, and of a generator's."
const GIVEN, GENERATOR = Symbol("#given"), Symbol("#generator")

"What a call can reach from the `given` values, and from a `Summary` among them."
reach_of(given::Vector{Any}) = @lock CODE_LOCK invokelatest(find_reach, given)::Reach

function find_reach(given::Vector{Any})
    reach = Reach(; index=code_index())
    for x in given
        x isa Summary ? visit_summary!(reach, x, nothing) : push!(reach.pending, Pair{Any,Symbol}(plain(x), GIVEN))
    end
    while !isempty(reach.pending) || !isempty(reach.with_rules)
        if isempty(reach.pending)
            reach.is_behind_rule, name = true, pop!(reach.with_rules)
            visit_group!(reach, reach.index.rules[name])
            is_library(name.module) || visit_group!(reach, method_group(reach.index, name))
        else
            pair = pop!(reach.pending)
            visit_value!(reach, pair.first, pair.second, nothing)
        end
    end
    return reach
end

is_new!(reach::Reach, x) = !(x in reach.seen) && (push!(reach.seen, x); true)

visit_group!(reach::Reach, group::MethodGroup) = foreach(i -> visit_summary!(reach, group.summaries[i], group.methods[i]), eachindex(group.methods))

function visit_summary!(reach::Reach, summary::Summary, method::Union{Nothing,Method})
    reach.catches |= summary.catches
    reach.draws |= summary.draws
    summary.unchecked === nothing || push!(reach.unchecked, Unchecked(summary.unchecked::Symbol, method, reach.is_behind_rule))
    append!(reach.logs, summary.logs)
    for name in summary.variables
        push!(reach.variables, name)
        push!(reach.pending, Pair{Any,Symbol}(global_value(name), name.name))
    end
    for pair in summary.constants
        visit_value!(reach, pair.first, pair.second, method)
    end
end

"The functions and types through which Python is called. `Crossing` fills it."
const CALLS_PYTHON = Core.TypeName[]

function visit_name!(reach::Reach, name::Core.TypeName, method::Union{Nothing,Method})
    has_rules, is_in_library = haskey(reach.index.rules, name), is_library(name.module)
    reach.hides_values |= name in CALLS_PYTHON
    is_in_library && reads_the_outside(name) && push!(reach.unchecked, Unchecked(plain_name(name), method, reach.is_behind_rule || has_rules))
    (has_rules || !is_in_library) && is_new!(reach, name) || return
    push!(has_rules ? reach.with_rules : reach.pending, has_rules ? name : Pair{Any,Symbol}(method_group(reach.index, name), GIVEN))
    visit_name!(reach, (Base.unwrap_unionall(name.wrapper)::DataType).super.name, method)
    return
end

"What has neither state nor code that a result depends on."
const Inert = Union{
    Base.BitInteger,Bool,Float,BigInt,BigFloat,String,Symbol,Nothing,Unset,Regex,Base.AbstractLock,Base.GenericCondition,
    ComplexFloat,Expr,Method,Core.SimpleVector,Core.TypeName,TypeVar,GlobalRef,
}

"The user's functions inside an object of this package."
function functions_inside(x)
    x isa Union{TracedFunction,Jitted,Each,JacobianOf,OfLeaves,Weighted,GradientOf} && return Any[plain(getfield(x, :f))]
    return x isa Backward ? Any[x.rule] : x isa OneOf ? Any[getfield(x, :rule)] : Any[]
end

function visit_value!(reach::Reach, x, origin::Symbol, method::Union{Nothing,Method})
    x isa Inert && return
    x isa Ptr && return push!(reach.pointers, Core.bitcast(Ptr{Cvoid}, x))
    x isa Task && return istaskstarted(x) || push!(reach.pending, Pair{Any,Symbol}(x.code, origin))
    x isa MethodGroup && return visit_group!(reach, x)
    x isa Type && return foreach(name -> visit_name!(reach, name, method), names_in!(Core.TypeName[], x))
    if x isa Module
        is_library(x) || push!(reach.unchecked, Unchecked(:getglobal, method, reach.is_behind_rule))
        return
    end
    x isa IO && !(x isa Base.GenericIOBuffer) && return  # reading from it takes a function of `READS_THE_OUTSIDE`
    name, pending = typeof(x).name, reach.pending
    ismutable(x) && !is_new!(reach, x) && return
    visit_name!(reach, name, method)
    if Base.moduleroot(name.module) === PyJDiff
        reach.hides_values |= holds_live_nodes(x)
        return foreach(f -> push!(pending, Pair{Any,Symbol}(f, origin)), functions_inside(x))
    end
    x isa AbstractRNG && (origin = GENERATOR)
    ismutable(x) && push!(reach.objects, Pair{Any,Symbol}(x, origin))
    if x isa Union{Array,Memory}
        element = element_type(x)
        element <: Inert && return
        for i in 1:(isbitstype(element) ? min(stored_count(x), 1) : stored_count(x))
            push!(pending, Pair{Any,Symbol}(element_at(x, i), origin))
        end
    else
        for i in 1:nfields(x)
            push!(pending, Pair{Any,Symbol}(field_at(x, i), origin))
        end
    end
    return
end
