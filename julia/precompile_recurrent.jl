"Every cell in both precisions, differentiated and batched; and one to the second order."
function rehearse_recurrent()
    for dtype in (Float64, Float32), (code, cell) in enumerate(CELLS)
        width = 3 * gate_count(cell)
        shapes = ([2, 7, 2, width], [7, 2, 3 * state_count(cell)], [2, width, 3], [2, 2, width])
        rehearse(IRType[ArrayType(dtype, shape) for shape in shapes]...) do inputs, state, weights, biases
            getindex(recurrence(inputs, state, weights, biases, iota(inputs.builder, 7), code - 1), 0)
        end
    end
    rehearse(IRType[ArrayType(Float64, shape) for shape in ([2, 1, 1, 4], [1, 1, 2], [1, 4, 1], [2, 1, 4])]...) do args...
        lengths, lstm = iota(args[1].builder, 1), length(CELLS) - 1
        result = recurrence(args..., lengths, lstm)
        recurrence_gradient(1, TupleTangent(0 => getindex(result, 0)), result, Traced[args..., lengths], lstm)
    end
    precompile(Tuple{Parts,Address})
end
