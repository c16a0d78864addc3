# Statements that a Python function computes. Each names it by a number, which is valid in one process
# (`pyjdiff/_ir/host.py`), and becomes an `opaque` once nothing will differentiate it.

"Sends its operands to a Python function, along with the other parameters of its statement."
struct HostCall <: Function
    op::Symbol
    "The function's number first. A program is its JSON text, by which Python keeps it loaded."
    params::Vector{Any}
    source::Source
end

function ((; op, params, source)::HostCall)(arrays::Vector{Any})
    callback = JsonObject(
        "host" => String(op), "params" => params, "source" => Any[source.file, source.line],
        "operands" => Any[Crossing.Elements(array) for array in arrays])
    results = Crossing.ask_python(callback)["results"]::Vector{Any}
    return Any[(result::Crossing.Elements).array for result in results]
end

struct FinaliseOnHost <: Function
    op::Symbol
end

function ((; op)::FinaliseOnHost)(builder::Builder, args::Vector{Traced}, @nospecialize(given...))
    inputs, params = types_of(args), Any[given...]
    outputs = (result_type(op, inputs, params)::TupleType).elements
    sent = Any[param isa Program ? json_text(encode(param)) : param for param in params]
    key = json_text(Any[String(op), sent, builder.source.file, builder.source.line])
    call = interned_opaque(key, "Python $op", HostCall(op, sent, builder.source), inputs, outputs, "")
    return emit(builder, :opaque, args, Any[call])
end

set_host_rules(op::Symbol, gradients::Function) = set_rules(op; gradients, batch=batch_by_scan, finalise=FinaliseOnHost(op))

# What the function returns, in the types of the empty program `results`. It has a derivative only for
# its first `linear` operands, in which it is linear: that is the same statement `transposed`, which
# Python finds by probing.
@primitive host(operands..., callee::Int, results::Program, linear::Int, transposed::Bool; may_fail, switches, calls=:python) = begin
    type = results.output_type
    @expect type isa TupleType && all(t -> t isa ArrayType, [operands; type.elements]) "host takes and returns arrays"
    @expect 0 <= linear <= length(operands) "host has too few operands"
    type
end

const BLACK_BOX = "This function runs as a black box, on plain arrays, and has no differentiation rule beyond the first " *
                  "derivative that custom_vjp gives it. For a higher one, give each black box in fwd and bwd a custom_vjp of its own."

function host_gradients(
    builder::Builder, args::Vector{Traced}, wanted::Mask, dy::TupleTangent, callee::Int, results::Program, linear::Int, transposed::Bool,
)
    types = output_types(results)
    rule = MissingRule("$BLACK_BOX (host function $callee)", builder.source)  # by which Python finds its name
    absent = interned_opaque(rule, "missing rule of a black box", rule, IRType[], types_of(args), "")
    gradients = elements_of(emit(builder, :opaque, Traced[], Any[absent]))
    if any(wanted[1:linear])
        operands = [parts_at(builder, dy, collect(eachindex(types)), types); args[linear+1:end]]
        results = Program(Statement[], ZERO, TupleType(types_of(args[1:linear])))
        gradients[1:linear] = elements_of(emit(builder, :host, operands, Any[callee, results, length(types), !transposed]))
    end
    return spread_tangents(length(args), findall(wanted), gradients[wanted])
end

set_host_rules(:host, host_gradients)

"A tuple of the `x` for which `A x` is the matrix `b`."
@primitive sparse_solve(entries::ArrayType, rows::ArrayType, columns::ArrayType, b::ArrayType, callee::Int; may_fail, calls=:python) = begin
    fits = rows == columns == with_dtype(entries, Int64) && length(entries.shape) == 1 && length(b.shape) == 2
    @expect fits && entries.dtype === b.dtype "sparse_solve is applied to the wrong types"
    TupleType(IRType[b])
end

function sparse_solve_gradients(builder::Builder, args::Vector{Traced}, ::Mask, dy::TupleTangent, callee::Int)
    entries, rows, columns, _ = args
    solved(operands::Vector{Traced}) = getindex(emit(builder, :sparse_solve, operands, Any[callee]), 0)
    at(x::Traced, indices::Traced) = gather(x, make_tuple(builder, [indices]))
    db = solved([entries, columns, rows, part(dy, 0)::Traced])
    products = chain_multiply.(at(db, rows), at(solved(args), columns))
    return spread_tangents(4, [1, 4], [negative.(reduce_sum(products, [1])), db])
end

set_host_rules(:sparse_solve, sparse_solve_gradients)
