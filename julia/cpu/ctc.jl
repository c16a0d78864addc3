# CTC by the forward and backward recursions, in log space and in double precision.

"What a running plan has to warn of once it has finished."
const WARNING = Ref{Union{Nothing,ProgramError}}(nothing)

const LABEL_TOO_LONG = "ctc_loss was given a label that is too long for its input. That sequence has an infinite " *
                       "loss and a zero gradient."

"The paths of one sequence. Each vector of states has two unreachable ones at either end."
struct Lattice{T}
    scores::MatrixAt{T}
    classes::Ints
    "0 for a state that may be reached from two states back, and else `-Inf`."
    skips::Vector{Float64}
end

states_of(lattice::Lattice) = 3:length(lattice.classes)-2

function Lattice{T}(routine::Routine, bases::Vector{Address}, member::Int, blank::Int) where {T}
    scores, labels, frame_counts, label_counts = routine.inputs
    (; at, rows, columns, row_stride, column_stride), width = MatrixAt{T}(scores, address(bases, scores), member), last(labels.shape)
    clipped(view::View, index::Int, highest::Int) = clamp(load(Int64, address(bases, view), index), 0, highest)
    frames, count = clipped(frame_counts, member + 1, rows), clipped(label_counts, member + 1, width)
    classes, skips, needed = fill(blank, 2 * count + 5), fill(-Inf, 2 * count + 5), count
    for i in 1:count
        classes[2*i+2] = clipped(labels, member * width + i, columns - 1)
        classes[2*i+2] == classes[2*i] ? (needed += 1) : (skips[2*i+2] = 0)
    end
    needed > frames && (WARNING[] = ProgramError(:warning, LABEL_TOO_LONG, routine.source))
    return Lattice{T}(MatrixAt{T}(at, frames, columns, row_stride, column_stride), classes, skips)
end

@inline function log_sum_exp(a::Float64, b::Float64, c::Float64)
    largest = numpy_maximum(numpy_maximum(a, b), c)
    shift = ifelse(largest == -Inf, 0.0, largest)
    return shift + vector_log(vector_exp(a - shift) + vector_exp(b - shift) + vector_exp(c - shift))
end

"Follow the paths in column `from` of `sums` one frame on into column `to`, or with `direction = -1` one back."
function advance!(sums::Matrix{Float64}, to::Int, from::Int, skips::Vector{Float64}, direction::Int)
    @inbounds @simd ivdep for s in 3:length(skips)-2
        sums[s, to] = log_sum_exp(sums[s, from], sums[s-direction, from], sums[s-2*direction, from] + skips[s+1-direction])
    end
end

function add_scores!(sums::Matrix{Float64}, column::Int, lattice::Lattice{T}, frame::Int) where {T}
    for s in states_of(lattice)
        sums[s, column] += load(T, entry(lattice.scores, frame - 1, lattice.classes[s]))
    end
end

"The log-sums of the paths that reach each state (a row) after 0, 1, ... frames, and of those that finish."
function forward_sums(lattice::Lattice)
    sums = fill(-Inf, length(lattice.classes), lattice.scores.rows + 1)
    sums[3, 1] = 0
    for frame in 1:lattice.scores.rows
        advance!(sums, frame + 1, frame, lattice.skips, 1)
        add_scores!(sums, frame + 1, lattice, frame)
    end
    return sums, logaddexp(sums[end-2, end], sums[end-3, end])
end

"Subtract from each frame and class of `gradient` the share of the paths that pass through it."
function subtract_shares!(gradient::MatrixAt{T}, lattice::Lattice{T}) where {T}
    before, total = forward_sums(lattice)
    total == -Inf && return
    after, from = fill(-Inf, length(lattice.classes), 2), 1
    after[end-2, from] = 0
    for frame in lattice.scores.rows:-1:1
        advance!(after, 3 - from, from, lattice.skips, -1)
        from = 3 - from
        for s in states_of(lattice)
            at = entry(gradient, frame - 1, lattice.classes[s])
            store!(at, T(load(T, at) - vector_exp(before[s, frame+1] + after[s, from] - total)))
        end
        add_scores!(after, from, lattice, frame)
    end
end

"The routine of `ctc`, or of `ctc_gradient` on an output of zeros."
struct AlignLabels <: Function
    blank::Int
    is_gradient::Bool
end

function ((; blank, is_gradient)::AlignLabels)(routine::Routine, bases::Vector{Address}, ::Type{T}) where {T}
    output = routine.output::View
    for member in 0:element_count(last(routine.inputs))-1
        check_interrupt()
        lattice, to = Lattice{T}(routine, bases, member, blank), address(bases, output)
        is_gradient ? subtract_shares!(MatrixAt{T}(output, to, member), lattice) :
        store!(to, T(0 - last(forward_sums(lattice))), member + 1)
    end
end

for (op, is_gradient) in (:ctc => false, :ctc_gradient => true)
    lowers(op) do lowering, type, scores, labels, frame_counts, label_counts, blank
        inputs = View[scores, dense(lowering, labels), dense(lowering, frame_counts), dense(lowering, label_counts)]
        result = is_gradient ? filled_array(constant(lowering, zero(type.dtype)), type.shape) : new_array(type.dtype, type.shape)
        call!(lowering, AlignLabels(blank, is_gradient), type.dtype, inputs, result)
    end
end
