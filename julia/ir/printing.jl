function Base.show(io::IO, t::ArrayType)
    print(io, DTYPE_NAMES[t.dtype], '[', join(t.shape, ", "), ']')
    t.device === :cpu || print(io, '@', t.device)
end

Base.show(io::IO, t::TupleType) = print(io, tuple_text(String[string(e) for e in t.elements]))

Base.show(io::IO, x::Traced) = print(io, "Traced(", x.type, ')')

tuple_text(parts::Vector{String}) = string('(', join(parts, ", "), length(parts) == 1 ? ",)" : ")")

param_text(param::Ints) = string('[', join(param, ", "), ']')
param_text(param::DataType) = DTYPE_NAMES[param]
param_text(param::Real) = string(param)
param_text(param::Program) = replace(string(param), "\n" => "\n  ")

function Base.show(io::IO, program::Program)
    names = statement_names(program)
    name(id::Int) = id == ZERO ? "zero" : names[id]
    declaration(id::Int) = string(names[id], ": ", program.statements[id].type)
    inputs = findall(statement -> statement.op === :input, program.statements)
    println(io, "program(", join(map(declaration, inputs), ", "), "):")
    for (id, statement) in enumerate(program.statements)
        statement.op in (:input, :literal) && continue
        arguments = String[name(arg) for arg in statement.args]
        append!(arguments, String[param_text(param) for param in statement.params])
        print(io, "  ", statement.op === :guard ? "" : declaration(id) * " = ")
        print(io, statement.op, '(', join(arguments, ", "), ')')
        source = statement.source
        println(io, source === NO_SOURCE ? "" : "  # $(basename(source.file)):$(source.line)")
    end
    print(io, "  return ", name(program.output))
end

"Literals are shown where they are used; everything else is numbered."
function statement_names(program::Program)
    count = 0
    return String[
        s.op === :literal ? string(s.params[2]) : s.op === :guard ? "" : "%$(count += 1)"
        for s in program.statements
    ]
end
