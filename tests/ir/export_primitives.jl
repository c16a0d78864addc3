"""
Writes the declarations of the primitives for Python, as `pyjdiff/_ir/primitives.json`:

    pyjdiff julia tests/ir/export_primitives.jl

A type rule is written as its syntax tree, which `pyjdiff/_ir/saved/inference.py` evaluates. A string is a
variable, and a list is a call or one of the forms `quote`, `block`, `if`, `=`, `for` and `lambda`.
"""
module ExportPrimitives

Base.Experimental.@compiler_options optimize = 0 compile = min infer = no

using PyJDiff: PyJDiff
using PyJDiff.IR: DTYPE_NAMES, ElementwiseType, PRIMITIVES, Primitive, Traits, is_transient, json_text, result_dtype, takes

const ROOT = normpath(@__DIR__, "..", "..")
const PATH = joinpath(ROOT, "pyjdiff", "_ir", "primitives.json")

"Functions of the package that Python has in a form of its own."
const NATIVE = (:broadcast_shapes, :ends_in_tuple, :input_types, :malformed, :with_entry)

"The translation of one function. `functions` collects those that it calls."
struct Scope
    home::Module
    locals::Set{Symbol}
    functions::Dict{Symbol,Any}
    "The expression that `end` stands for."
    last_index::Any
end

pattern(name::Symbol, scope::Scope) = (push!(scope.locals, name); String(name))
function pattern(target::Expr, scope::Scope)
    target.head in (:(::), :...) && return pattern(target.args[1], scope)
    target.head === :tuple || error("cannot export the pattern `$target`")
    return Any[pattern(part, scope) for part in target.args]
end

function lambda(arguments, body, scope::Scope)
    inner = Scope(scope.home, copy(scope.locals), scope.functions, scope.last_index)
    patterns = Any[pattern(argument, inner) for argument in arguments]
    last = Meta.isexpr(body, :block) ? body.args[end] : nothing
    Meta.isexpr(last, :return) && (body = Expr(:block, body.args[1:end-1]..., last.args[1]))
    return Any["lambda", patterns, translate(body, inner)]
end

function definition_of(f::Function)
    method = only(methods(f))
    lines = readlines(String(method.file))
    return first(Meta.parse(join(lines[method.line:end], '\n'), 1))
end

is_global(x, scope::Scope) = x isa Symbol && !(x in scope.locals) && isdefined(scope.home, x)
dtype_names(T::Type) = sort!([name for (dtype, name) in DTYPE_NAMES if dtype <: T])

translate(number::Integer, ::Scope) = number
translate(text::String, ::Scope) = Any["quote", text]
translate(values::Vector, scope::Scope) = Any["vect"; Any[translate(value, scope) for value in values]]

function translate(name::Symbol, scope::Scope)
    name === :end && return translate(scope.last_index, scope)
    is_global(name, scope) && !(name in NATIVE) || return String(name)
    value = getglobal(scope.home, name)
    value isa Union{Integer,Vector} && return translate(value, scope)
    haskey(DTYPE_NAMES, value) && return name === :Int ? "Int" : Any["DataType", translate(DTYPE_NAMES[value], scope)]
    if value isa Function && Base.moduleroot(parentmodule(value)) === PyJDiff && !haskey(scope.functions, name)
        scope.functions[name] = nothing  # it may call itself
        call, body = definition_of(value).args
        scope.functions[name] = lambda(call.args[2:end], body, Scope(parentmodule(value), Set(), scope.functions, nothing))
    end
    return String(name)
end

function translate(x::Expr, scope::Scope)
    head, args = x.head, filter(arg -> !(arg isa LineNumberNode), x.args)
    form(name::String, parts) = pushfirst!(Any[translate(part, scope) for part in parts], name)
    head === :block && return length(args) == 1 ? translate(args[1], scope) : form("block", args)
    head === :(::) && return translate(args[1], scope)
    head === :. && return form("getproperty", (args[1], String(args[2].value)))
    head === :if && return form("if", [args; false][1:3])
    head === :&& && return form("if", (args[1], args[2], false))
    head === :|| && return form("if", (args[1], true, args[2]))
    head === :+= && return translate(:($(args[1]) = $(args[1]) + $(args[2])), scope)
    head === :-> && return lambda(args[1:1], args[2], scope)
    head === :<: && return Any["in", translate(args[1], scope), Any["quote", dtype_names(getglobal(scope.home, args[2]))]]
    head in (:vect, :tuple) && return form("vect", args)
    head in (:vcat, :string) && return form(String(head), args)
    head in (:comprehension, :typed_comprehension) && return translate(args[end], scope)
    if head === :(=)
        value = translate(args[2], scope)
        return Any["=", pattern(args[1], scope), value]
    elseif head === :for
        items = translate(args[1].args[2], scope)
        return Any["for", pattern(args[1].args[1], scope), items, translate(args[2], scope)]
    elseif head === :generator && Meta.isexpr(args[2], :filter)
        test, (item, items) = args[2].args[1], args[2].args[2].args
        return form("map", (Expr(:->, item, args[1]), Expr(:call, :filter, Expr(:->, item, test), items)))
    elseif head === :generator
        return form("map", (Expr(:->, args[2].args[1], args[1]), args[2].args[2]))
    elseif head === :comparison
        tests = [Expr(:call, args[i], args[i-1], args[i+1]) for i in 2:2:length(args)]
        return translate(foldr((a, b) -> :($a && $b), tests), scope)
    elseif head === :macrocall && args[1] === Symbol("@expect")
        return translate(:($(args[2]) || malformed($(args[3]))), scope)
    elseif head === :ref && is_global(args[1], scope) && getglobal(scope.home, args[1]) isa Type
        return form("vect", args[2:end])
    elseif head === :ref
        inner = Scope(scope.home, scope.locals, scope.functions, :(length($(args[1]))))
        return Any["getindex", translate(args[1], scope), translate(only(args[2:end]), inner)]
    elseif head === :call && args[1] === :length && is_global(args[2], scope)
        return length(getglobal(scope.home, args[2]))
    elseif head === :call
        return form(translate(args[1], scope), args[2:end])
    end
    error("cannot export `$x`: see docs/internals/extending.md for what a type rule may use")
end

"The definitions that follow `@primitive` in the sources, by name."
function primitive_definitions()
    found = Dict{Symbol,Expr}()
    function search(x)
        Meta.isexpr(x, (:toplevel, :macrocall)) || return
        x.args[1] === Symbol("@primitive") ? found[x.args[3].args[1].args[1]] = x.args[3] : foreach(search, x.args)
    end
    for (folder, _, files) in walkdir(joinpath(ROOT, "julia")), file in files
        text = read(joinpath(folder, file), String)
        occursin("\n@primitive", text) && search(Meta.parseall(text))
    end
    return found
end

"JSON for an object, with its keys in the order given."
object(pairs, separator=", ", margin="") = string('{', margin, join(("\"$key\": $text" for (key, text) in pairs), separator), margin, '}')
table(pairs) = object(sort(pairs; by=first), ",\n", "\n")

plain(value) = value isa Symbol ? String(value) : value isa Tuple ? collect(value) : value
kind_of(T::Type) = T === Vector{Int} ? "Ints" : T isa Union ? "Int" : T === Int ? "Int" : String(nameof(T))

function entry(primitive::Primitive, definitions::Dict{Symbol,Expr}, functions::Dict{Symbol,Any})
    (; name, arity, params, infer) = primitive
    traits = Pair{Symbol,Any}[trait => getfield(primitive.traits, trait) for trait in fieldnames(Traits)]
    push!(traits, :expands => primitive.expand !== nothing, :transient => is_transient(primitive))
    fields = [
        :traits => object(trait => json_text(plain(value)) for (trait, value) in traits if value !== nothing && value !== false),
        :params => object(param => json_text(kind_of(T)) for (param, T) in params),
    ]
    if infer isa ElementwiseType
        dtypes = sort!([text => DTYPE_NAMES[result_dtype(infer, dtype)] for (dtype, text) in DTYPE_NAMES if takes(infer, dtype)])
        operands = [infer.condition && i == 1 ? "Condition" : "ArrayType" for i in 1:arity]
        push!(fields, :operands => json_text(operands), :dtypes => object(from => json_text(to) for (from, to) in dtypes))
    elseif !is_transient(primitive) && primitive.traits.calls === nothing
        call, body = definitions[name].args
        arguments = filter(argument -> !Meta.isexpr(argument, :parameters), call.args[2:end])
        arity < 0 || push!(fields, :operands => json_text([String(argument.args[2]) for argument in arguments[1:arity]]))
        push!(fields, :rule => json_text(lambda(arguments, body, Scope(parentmodule(infer), Set(), functions, nothing))))
    end
    return name => object(fields)
end

function exported_text()
    definitions, functions = primitive_definitions(), Dict{Symbol,Any}()
    primitives = table([entry(primitive, definitions, functions) for primitive in values(PRIMITIVES)])
    note = json_text("Written by tests/ir/export_primitives.jl from the declarations in julia/.")
    return object([:note => note, :primitives => primitives, :functions => table([f => json_text(tree) for (f, tree) in functions])], ",\n") * "\n"
end

abspath(PROGRAM_FILE) == (@__FILE__) && write(PATH, exported_text())

end
