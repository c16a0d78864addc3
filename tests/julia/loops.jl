# Captured loops, against the same function run by Julia.

"Check `f` as `agrees` does, and that its program is short and holds a nest."
function is_captured(@nospecialize(f), x::Vector{Float64})
    found = statements(f, x)
    1 <= count(==(:nest), found) <= 4 && length(found) < 400 || error("$(count(==(:nest), found)) nests among $(length(found)) statements")
    return agrees(f, Any[x])
end

function pendulum(x::Vector{Float64})
    angle, speed = x[1], x[2]
    for _ in 1:2000
        speed -= 1e-3 * x[3] * sin(angle)
        angle += 1e-3 * speed
    end
    return angle^2 + speed^2
end

function stencil(x::Vector{Float64})
    now, next = [x; zeros(9)], zeros(length(x) + 9)
    for _ in 1:101
        @inbounds for i in 2:length(now)-1
            next[i] = now[i] + 0.2 * (now[i-1] - 2now[i] + now[i+1])
        end
        now, next = next, now
    end
    return [sum(abs2, now), next[3]]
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
    for day in 1:1500
        fill_step!(tank, 1.5 + sin(day / 30), x[1], 8x[2])
        push!(levels, tank.level)
        day % 3 == 0 && push!(levels, x[3])
    end
    return tank.spilled + sum(levels) / length(levels)
end

function runge_kutta(p)
    slope(u) = [p[1] * u[1] - u[1] * u[2], p[2] * u[1] * u[2] - p[3] * u[2]]
    u = before = [1.0, 0.5]
    for _ in 1:600
        before, u = u, u .+ 0.005 .* slope(u + 0.0025 * slope(u))
    end
    return u - 0.5before
end

function fixed_point(p)
    u, rounds = ones(3), 0
    while true
        next = 0.99 .* u .+ 0.01 .* cos.(p .* u)
        rounds += 1
        maximum(abs, next - u) < 1e-13 && rounds > 600 && return next
        u = next
    end
end

function with_jumps(p)
    total, last = 0, 0.0
    for i in 1000:-2:1, (k, w) in enumerate((p[1], 2.0))
        mod(i, 7) == 0 && continue
        last = w * cos(i * k) + p[mod1(i, 3)]
        total += last > 1 ? last^2 : 0
        i < 20 && break
    end
    return total * last
end

struct Body
    position::NTuple{2,Float64}
    speed::ComplexF64
    hits::Int
end

function bouncing(p)
    bodies = [Body((p[1] * i, p[2]), complex(p[3], i / 10), 0) for i in 1:6]
    for _ in 1:150, i in eachindex(bodies)
        (; position, speed, hits) = bodies[i]
        moved = position .+ 0.01 .* reim(speed)
        bodies[i] = moved[2] > 1.6 ? Body(position, conj(speed), hits + 1) : Body(moved, speed * cis(0.001p[1]), hits)
    end
    return sum(body -> sum(body.position) + body.hits, bodies)
end

function with_state(p)
    settings, total, rng, grid = Dict(:rate => p[1], :other => 1.0), Ref(0.0), Xoshiro(1), zeros(4, 5)
    add!(v) = total[] += v
    for step in 1:700
        try
            add!(settings[:rate] * rand(rng) + p[2] * randn(rng)^2)
        finally
            settings[:rate] *= 0.999
        end
        @views grid[:, 1+step%5] .+= p[3] .* grid[:, 1] ./ 700 .+ 1
    end
    return total[] + sum(grid)
end

function interrupted(p)
    y, log = p[1], String[]
    for step in 1:1500
        y += 0.001 * sin(p[2] * y)
        step % 600 == 0 && push!(log, "step $step")
    end
    return y * length(log)
end

function aliased(p)
    a = [p; p; p]
    b, c = a, copy(a)
    for round in 1:100
        for i in 2:9
            a[i] = 0.5 * b[i-1] + p[2] * 0.1
        end
        b = isodd(round) ? c : a
    end
    return a
end

@testset "loops are captured" begin
    @test all(f -> is_captured(f, [0.4, 1.5, 0.9]), (pendulum, stencil, overflow))
    @test is_captured(runge_kutta, [0.4, 1.5, 0.9])
    @test is_captured(fixed_point, [0.4, 1.5, 0.9])
    @test is_captured(with_jumps, [0.4, 1.5, 0.9])
    @test is_captured(bouncing, [0.4, 1.5, 0.9])
    @test is_captured(with_state, [0.4, 1.5, 0.9])
    @test is_captured(interrupted, [0.4, 1.5, 0.9])
    @test is_captured(aliased, [0.4, 1.5, 0.9])
    @test is_captured(p -> sum(p[1] * v^2 for v in 1:3000 if isodd(v)) / 1e9, [0.4])
    @test check_grads(pendulum, [0.4, 1.5, 0.9]; order=2)
end

@enum Heading rising falling

"Integers by their bits, an enum, a mask and a sort."
function with_bits(p)
    total, heading, mask = 0.0, rising, isodd.((1:600) .÷ 3)
    for i in 1:600
        mask[i] && (heading = heading == rising ? falling : rising)
        whole = (-i >> (i % 70)) + count_ones(i) - leading_zeros(i) + trailing_zeros(i % UInt8) + Base.checked_mul(i, -3) + Int(heading)
        total += (-1)^i * whole * sort([p[1], p[2], i / 301]; rev=true)[2]
    end
    return total
end

function cell_at(level, step)
    while true
        cell = Ref(1.0)
        (level += step) > 1 && return cell
    end
end

"Objects that leave the loop that has made them, and are written on one way only."
function escaping(p)
    total = 0.0
    for i in 1:600
        cell, last = cell_at(0.0, p[1] / 7), Ref(0.0)
        isodd(i) && (cell[] = p[2])
        total += cell[]
        total < 0 && return last
        total > 700.1 && (last[] = total; return last)
    end
end

"Arrays that are told apart although they are empty, and one that shares the memory of a vector that may grow."
function identities(p)
    a, b, matrix = Float64[], Float64[], [p p]
    vector = vec(matrix)
    for i in 1:601
        a, b = b, a
        (vector[1] += p[2] / i) < 0 && push!(vector, 1.0)
    end
    return sum(push!(a, p[1])) + length(b) + sum(matrix)
end

"The loop of the inner transform ends at a number that the outer one traces."
function outer_bound(p)
    count = round(Int, 1000p[1])
    return grad(v -> (total = 0.0; for i in 1:count; total += v * i; end; total), p[2])[2][1]
end

@testset "what a captured loop leaves behind" begin
    p = [0.4, 1.5, 0.9]
    @test is_captured(with_bits, p)
    @test is_captured(p -> escaping(p)[], p)
    @test agrees(identities, Any[p])
    @test trace(outer_bound, [0.7, 1.0])([0.7, 2.0]) == sum(1:700)
end

function draining(x)
    for _ in 1:5000
        x = sqrt(x)^2 - 0.001
    end
    return x
end

function skipping(w)
    total = 0.0
    for i in 1:3000
        w[1+i%2] == 0 || (total += i * w[1+i%2])
    end
    return total
end

tripled(v::Float64) = 3v
@diffrule tripled(v) v 3dy

"Only the way that cannot be captured changes anything."
function mostly_idle(w)
    total = 0.0
    for i in 1:600
        i * w > 590.5 && (total += tripled(w))
    end
    return total
end

@testset "a loop that gives nothing still makes its checks" begin
    idle, drained = jit(mostly_idle), jit(x -> (draining(x); x))
    @test grad(mostly_idle, 1.0) == (30.0, (30.0,))
    @test (idle(0.5), idle(1.0), drained(6.0)) == (0.0, 30.0, 6.0)
    @test_throws DomainError drained(1.0)
end

@testset "errors and ties inside a captured loop" begin
    @test_throws DomainError grad(draining, 1.0)
    @test_throws BoundsError grad(v -> sum(@inbounds v[i] for i in 1:2001), ones(2000))
    @test_throws "has a tie" grad(skipping, [1.0, 0.0])
    slope = jit(w -> grad(skipping, w)[2][1])
    @test slope([1.0, 2.0]) == [sum(2:2:3000), sum(1:2:3000)]
    @test_throws "has a tie" slope([1.0, 0.0])
end
