"Calls a Julia function on copies of its operands, so that it never sees the executor's memory."
struct RunOpaque <: Function
    call::Opaque
    "Dense, with their axes reversed: that is Julia's order."
    inputs::Vector{View}
    outputs::Vector{View}
    source::Source
end

function ((; call, inputs, outputs, source)::RunOpaque)(bases::Vector{Address}, ::Address)
    arrays = Any[Array{view.dtype}(undef, reverse(view.shape)...) for view in inputs]
    for (array, view) in zip(arrays, inputs)
        GC.@preserve array unsafe_copyto!(Address(pointer(array)), address(bases, view), byte_count(view))
    end
    results = outside_workspace(() -> invokelatest(call.f, arrays))
    fits(result, view::View) = eltype(result) === view.dtype && Int[size(result)...] == reverse(view.shape)
    results !== nothing && length(results) == length(outputs) && all(map(fits, results, outputs)) ||
        throw(ProgramError(:guard, "$(call.name) returned other types or sizes than when it was traced", source))
    for (result, view) in zip(results, outputs)
        array = result isa Array ? result : collect(result)
        GC.@preserve array unsafe_copyto!(address(bases, view), Address(pointer(array)), byte_count(view))
    end
end

reversed_view(view::View) = restride(view, reverse(view.shape), reverse(view.strides))

lowers_control(:opaque) do lowering, type, operands, params
    inputs = View[dense(lowering, reversed_view(x)) for x in operands]
    outputs = View[new_array(t.dtype, reverse(t.shape)) for t::ArrayType in type.elements]
    control!(lowering, RunOpaque(params[1], inputs, outputs, current(lowering).source), InnerPlan[], inputs, outputs)
    Any[reversed_view(y) for y in outputs]
end
