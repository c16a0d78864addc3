# Gradients of Julia loops against the functions themselves: `pyjdiff julia benchmarks/julia_loops.jl`.

using PyJDiff, Printf

function pendulum(x::Vector{Float64})
    angle, speed = x[1], x[2]
    for _ in 1:100_000
        speed -= 1e-3 * x[3] * sin(angle)
        angle += 1e-3 * speed
    end
    return angle^2 + speed^2
end

function stencil(x::Vector{Float64})
    now, next = copy(x), zeros(length(x))
    for _ in 1:500
        @inbounds for i in 2:length(now)-1
            next[i] = now[i] + 0.2 * (now[i-1] - 2now[i] + now[i+1])
        end
        now, next = next, now
    end
    return sum(abs2, now)
end

mutable struct Tank
    level::Float64
    spilled::Float64
end

function fill_step!(tank::Tank, inflow::Float64, leak::Float64, height::Float64)
    tank.level += inflow - leak * sqrt(tank.level)
    if tank.level > height
        tank.spilled += tank.level - height
        tank.level = height
    end
    return tank
end

function overflow(x)
    tank, levels = Tank(1.0, 0.0), Float64[]
    for day in 1:100_000
        fill_step!(tank, 1.5 + sin(day / 30), x[1], x[2])
        push!(levels, tank.level)
    end
    return tank.spilled + sum(levels) / length(levels)
end

rosenbrock(x) = sum(100 * (x[i+1] - x[i]^2)^2 + (1 - x[i])^2 for i in 1:length(x)-1)

"The median seconds of a call of each of `functions`, which take turns, at points that keep moving."
function medians(functions, x; rounds=31, calls=1)
    times = [Float64[] for _ in functions]
    for round in 1:rounds, (f, own) in zip(functions, times)
        point = x .* (1 + 1e-4 * round)
        push!(own, @elapsed(for _ in 1:calls; Base.donotdelete(f(point)); end) / calls)
    end
    return [sort(own)[cld(end, 2)] for own in times]
end

function check(f, x, gradient)
    direction = cos.(eachindex(x))
    difference = (f(x + 1e-7direction) - f(x - 1e-7direction)) / 2e-7
    isapprox(sum(gradient .* direction), difference; rtol=1e-4) || error("the gradient of $f is wrong")
end

println("| loop | function, ms | first call, s | `jit` / function | `grad` / function |\n|---|--:|--:|--:|--:|")
ratios = Float64[]
for (f, x) in ((pendulum, [1.0, 0.0, 2.0]), (stencil, sin.(1:2000)), (overflow, [0.4, 12.0]))
    compiled = jit(v -> grad(f, v))
    first = @elapsed gradient = compiled(x)[2][1]
    check(f, x, gradient)
    plain, jitted, traced = medians((f, compiled, v -> grad(f, v)), x)
    push!(ratios, jitted / plain)
    @printf("| %s | %.2f | %.1f | %.1f | %.1f |\n", f, 1e3plain, first, jitted / plain, traced / plain)
end
@printf("| geometric mean | | | %.1f | |\n", prod(ratios)^(1 / length(ratios)))

compiled, x = jit(v -> grad(rosenbrock, v)), collect(0.1:0.1:1.0)
check(rosenbrock, x, compiled(x)[2][1])
@printf("\nA jitted gradient of Rosenbrock's function of ten numbers takes %.2f µs.\n", 1e6 * only(medians((compiled,), x; calls=10_000)))
