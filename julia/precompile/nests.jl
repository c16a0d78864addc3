"Code with every kind of instruction, from a vector to one of the same size."
function sample_code(vector::ArrayType)
    w = Writer(IRType[vector], IRType[vector])
    level, stop, given, summed = new_variable!(w, Float64), new_variable!(w, Bool), new_local!(w, vector), new_local!(w, vector)
    sums = subprogram((_, (x,)) -> [cumulative_sum(x, 0)], IRType[vector], NO_SOURCE)
    transfer!(w, :store, 2, 1)
    step, round = new_value!(w, Int64), new_value!(w, Int64)
    body = block!(w) do
        x = compute!(w, :power, Float64, load!(w, 1, [compute!(w, :remainder, Int64, step, literal!(w, 20))]), literal!(w, 2.0))
        is_large = compute!(w, :less, Bool, literal!(w, 0.3), compute!(w, :stop_gradient, Float64, x))
        add!(w, :check, 0, [is_large], 0, 0)
        rounds = block!(w) do
            write!(w, :store, level, compute!(w, :divide, Float64, compute!(w, :sin, Float64, load!(w, level)), x))
            write!(w, :store, stop, is_large)
        end
        sides = [block!(() -> add!(w, :for, round, [literal!(w, 100)], stop, nothing, [rounds]), w), block!(() -> transfer!(w, :store, given, 2), w)]
        add!(w, :if, 0, [is_large], 0, nothing, sides)
        add!(w, :call, 0, Int[], 0, Call(sums, [given, summed]))
        scale = compute!(w, :add, Float64, load!(w, level), compute!(w, :cast, Float64, step))
        for_elements!(w, vector) do index
            product = compute!(w, :multiply, Float64, load!(w, summed, index), compute!(w, :maximum, Float64, scale, load!(w, 2, index)))
            write!(w, :accumulate, 2, product, index)
        end
    end
    add!(w, :steps, step, [literal!(w, 3)], 0, nothing, [body])
    return w.code
end

"A nest, differentiated twice, batched, and run with checkpoints."
function rehearse_nests()
    vector, budgets = ArrayType(Float64, [20]), (STACK_BUDGET[], LEAST_STACK[])
    code = sample_code(vector)
    run(x::Traced) = getindex(emit(x.builder, :nest, [x], Any[code]), 0)
    STACK_BUDGET[] = LEAST_STACK[] = 8
    rehearse(vector) do x
        builder = Builder()
        getindex(emit(x.builder, :pullback, [x, x], Any[finish(run(input(builder, vector))), 1]), 0) .+ run(x)
    end
    send(JsonObject("request" => "print", "handle" => 0))
    send(JsonObject("request" => "fetch", "handle" => 0))
    STACK_BUDGET[], LEAST_STACK[] = budgets
    for primitive in values(PRIMITIVES)
        primitive.scalar === nothing || precompile(called, (typeof(primitive.scalar), fill(Float64, primitive.arity)...))
    end
end
