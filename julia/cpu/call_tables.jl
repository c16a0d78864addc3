"""
Functions of one signature, called by number. Native code for a `@cfunction` does not survive
precompilation and dynamic dispatch is slow, so the entries known in advance are called through
a `switch`. Later ones, for rare dtypes, fall back to dynamic dispatch.
"""
struct CallTable
    entries::Vector{Any}
    codes::IdDict{Any,Int}
end
CallTable(entries::Vector) = CallTable(entries, IdDict{Any,Int}(f => i for (i, f) in enumerate(entries)))

code_of(table::CallTable, @nospecialize(f)) =
    haskey(table.codes, f) ? table.codes[f] : (table.codes[f] = length(push!(table.entries, f)))

"The body of a function that calls entry `code` of `table` with `args`."
function switch(table::CallTable, args::Symbol...)
    cases = [:(code == $i && return @noinline $f($(args...))) for (i, f) in enumerate(table.entries)]
    return Expr(:block, cases..., :(return $(table.entries)[code]($(args...))::Nothing))
end

const COMMON_DTYPES = (Float64, Float32, Int64, Bool)
