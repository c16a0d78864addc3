"Rows are transformed together up to about this many elements, which stay in the cache."
const FOURIER_ELEMENTS = 8192
const MAX_LANES = 16

"The tables and working memory for one length. Plans run one at a time, so they can share it."
struct FourierPlan
    algorithm::Union{MixedRadix,Bluestein}
    lanes::Int
    signal::Signal
    spare::Signal
end

function FourierPlan(n::Int)
    algorithm = fourier_algorithm(n)
    lanes = clamp(FOURIER_ELEMENTS ÷ working_length(algorithm), 1, MAX_LANES)
    memory() = zeros(ComplexF64, lanes * working_length(algorithm))
    return FourierPlan(algorithm, lanes, memory(), memory())
end

const MAX_FOURIER_PLANS = 16
const FOURIER_PLANS = Dict{Int,FourierPlan}()

function fourier_plan(n::Int)
    haskey(FOURIER_PLANS, n) || length(FOURIER_PLANS) < MAX_FOURIER_PLANS || empty!(FOURIER_PLANS)
    return get!(() -> FourierPlan(n), FOURIER_PLANS, n)
end

"A routine that transforms each row of its input, whatever its strides."
struct TransformRows <: Function
    plan::FourierPlan
    is_inverse::Bool
end

function ((; plan, is_inverse)::TransformRows)(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T}
    x = only(routine.inputs)
    n, stride = last(x.shape), last(x.strides)
    rows, from, to = element_count(x) ÷ n, address(bases, x), address(bases, routine.output::View)
    oriented(z::Complex) = is_inverse ? conj(z) : z
    for before in 0:plan.lanes:rows-1
        lanes = min(plan.lanes, rows - before)
        for lane in 1:lanes
            row = from + offset_of(before + lane - 1, x.shape, x.strides, length(x.shape) - 1)
            for k in 0:n-1
                plan.signal[k*lanes+lane] = oriented(load(T, row + k * stride))
            end
        end
        result, _ = transform!(plan.algorithm, plan.signal, plan.spare, lanes)
        for lane in 1:lanes, k in 0:n-1
            store!(to, T(oriented(result[k*lanes+lane])), (before + lane - 1) * n + k + 1)
        end
    end
end

lowers(:fft) do lowering, type, z, sign
    result = new_array(type.dtype, type.shape)
    0 in type.shape && return result
    call!(lowering, TransformRows(fourier_plan(last(type.shape)), sign > 0), type.dtype, View[z], result)
end
