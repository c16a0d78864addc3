"The solvers' rules. Their programs are only built, since it takes Python to run them."
function rehearse_solvers()
    time, vector = ArrayType(Float64, Int[]), ArrayType(Float64, [2])
    slope = subprogram((_, (t, y, rate)) -> [rate .* y], IRType[time, vector, time], NO_SOURCE)
    residual = subprogram((_, (x, rate)) -> [x .* x .- rate], IRType[vector, time], NO_SOURCE)
    types = IRType[time, vector]
    solved = subprogram(types, NO_SOURCE) do builder, (rate, y)
        apply_once(op::Symbol, args::Vector{Traced}, params...) = getindex(emit(builder, op, args, Any[params...]), 0)
        guess = apply_once(:host, [y], 0, Program(Statement[], ZERO, TupleType(IRType[vector])), 1, false)
        root = apply_once(:implicit, [guess, rate], residual, 1e-3, false)
        none = Program(Statement[], ZERO, TupleType(IRType[]))
        integrated(start::Traced, limit::Int, few::Int) =
            apply_once(:ode, [start, rate, rate, y, rate], 0, slope, limit, none, none, Int[], Int[], Int[], false, few)
        b = integrated(root, 100, 100) .+ integrated(root, 100, 0) .+ integrated(root, 0, 0)
        [apply_once(:sparse_solve, [y, iota(builder, 2), iota(builder, 2), b], 0)]
    end
    for _ in 1:2
        first_order = solved
        solved = subprogram(types, NO_SOURCE) do builder, inputs
            wanted_gradients!(builder, first_order, [true, true], [1], outputs_of(builder, first_order, inputs)[1:1], inputs)
        end
    end
    executable_form(solved)
    empty!(RECENT_OPAQUES)
    precompile(Tuple{HostCall,Vector{Any}})
    precompile(Tuple{RunUfunc,Vector{Address},Address})
    precompile(special_gradients, (Builder, Vector{Traced}, Vector{Bool}, TupleTangent, Ufunc, DataType, Int))
    precompile(decode_ufunc, (String,))
    # No loop is run, so its address may be null.
    ufunc = Ufunc("j0", 1, Dict(DataType[Float64, Float64] => (Address(0), Address(0))))
    applied = subprogram((builder, xs) -> [getindex(emit(builder, :special, xs, Any[ufunc, Float64, 1]), 0)], IRType[vector], NO_SOURCE)
    Plan(executable_form(applied), [[8]])
    precompile(Tuple{RunOpaque,Vector{Address},Address})
end
