"Generations start anew in each process, so the package's image must hold nothing that is kept by one."
forget_code() = (empty!(LIBRARIES); empty!(FOREIGN_FUNCTIONS); CODE_INDEX[] = CodeIndex(); PRIMITIVE_RULES[] = (Snapshot(), zero(UInt)))

mutable struct SampleTank
    level::Float64
    spilled::Float64
end

function sample_loops(x::Vector{Float64})
    tank, levels, now, next, u = SampleTank(1.0, 0.0), Float64[], copy(x), zeros(length(x)), x[1:2]
    for step in 1:600
        tank.level += 1.5 + sin(step / 30) - x[1] * sqrt(tank.level)
        tank.level > x[2] && ((tank.spilled, tank.level) = (tank.spilled + tank.level - x[2], x[2]))
        push!(levels, tank.level)
        for i in 2:length(now)-1
            next[i] = now[i] + 0.2 * (now[i-1] - 2now[i] + now[i+1])
        end
        now, next, u = next, now, u .* 0.5 .+ 1
    end
    rounds = 0
    while (rounds += 1) < 600
        rounds == 550 && return tank.spilled + sum(levels) / length(levels) + sum(abs2, now) + u[1]
        tank.spilled *= 0.999
    end
    return 0.0
end

sample_product(a::Vector{Float64}, b) = a .* b
@diffrule sample_product(a, b) a dy .* b
@diffrule sample_product(a, b::Real) b dy[1] > 0 ? dy[1] : 0.0

"Sample sessions, run while the package is compiled, so that a first gradient compiles none of the front end."
function rehearse()
    x, w = [1.0, 2.0], [2.0 1.0; 0.5 3.0]
    display_text(value) = sprint(show, MIME("text/plain"), value; context=:limit => true)
    display_text(grad((a, b) -> sum((a, b)[1]), x, rand(2)))
    display_text(grad(a -> a^2 * sin(a) / 2 + 1, 1.0))
    grad((weight=w, bias=x), Dict(:v => [x])) do p, d
        v = d[:v][1]
        h = tanh.(p.weight * v .+ p.bias)
        sum(abs2, h .- v .* 2) + sum(exp.(h) .^ 2 ./ v) + sum(log.(sum(p.weight .* p.weight; dims=1))) + norm(p.weight \ v)
    end
    display_text(trace(w, x) do a, v
        out = similar(v)
        out[1] = v[2] > 0 ? v' * v : dot(v, x)
        out[2:2] .= a[[1], 1]
        mul!(view(out, 1:2), a, v, 1.0, 1.0)
        sum(map(e -> e > 0 ? e * e : zero(e), [out; vec(a'); v[v.>1]]))
    end)
    hessian(v -> v[1] * maximum(v), x)
    jvp(identity, (x,), (x,))
    grad(v -> sum(abs, v), [0.0, 1.0])
    state = Ref(1.0)
    slope = jit(v -> grad(u -> state[] * sample_loops(u), v))
    foreach(step -> (state[] = step; slope([0.4, 12.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0])), 1.0:3.0)
    grad(sample_loops, [0.4, 12.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
    for entry in (grad, vjp, jacobian, trace)
        precompile(Tuple{typeof(entry),Any,Any,Vararg{Any}})
    end
    # Only the user's rules are looked for.
    code_index().rules[typeof(sample_product).name] = MethodGroup(Method[], Summary[])
    failing = (v -> sum(sample_product(v, v[1])), v -> sum(sample_product(v, v)), v -> ccall(:cos, Float64, (Float64,), v[1]), v -> log(-v[1]))
    for f in failing
        try
            grad(f, x)
        catch error
            error isa Union{ProgramError,DomainError} ? sprint(showerror, error) : rethrow()
        end
    end
    # The samples above are this package's code, which `reach_of` does not enter.
    method_group(code_index(), typeof(rehearse).name)
    snapshot = Snapshot()
    add_state!(snapshot, reach_of(Any[summarise(first(methods(rehearse))), Ref(1.0), Dict(:a => [1.0])]))
    is_unchanged(snapshot), methods_by_struct()
    forget_code()
    foreach(empty!, (EXECUTABLES.entries, FRAMES, IR.RECENT_OPAQUES))
    IR.DEBUG_STATE[], CPU.WORKSPACE.bases, CPU.WORKSPACE.kernel_worlds = nothing, CPU.Address[], 0
end
