// A whole recurrence in one launch. A block runs one direction of one sequence, keeps the weights on
// chip, and has one barrier a step. LANES neighbouring threads share a unit, and the first stores it.
// variants.py defines LANES, THREADS, and HELD: the chunks of weights that fit a thread's registers.

// Operands are fetched this many steps before their use. It is also the number of shared vectors.
constexpr int AHEAD = 2;

// A thread's share of ROWS rows of LENGTH weights: every SPLIT-th chunk of each.
template <int ROWS, int LENGTH, int SPLIT> struct Weights {
    static constexpr int COLUMNS = (LENGTH + SPLIT * CHUNK - 1) / (SPLIT * CHUNK);
    static constexpr int VECTOR_CHUNKS = COLUMNS * SPLIT;

    Chunk held[ROWS * COLUMNS < HELD ? ROWS * COLUMNS : HELD];
    Chunk *overflow;
    int offset;

    template <class Read> __device__ __forceinline__ Weights(Read read) {
        extern __shared__ Chunk overflowing_weights[];
        overflow = overflowing_weights + threadIdx.x;
        // The shuffle keeps this in a register. Otherwise each step would wait to read threadIdx.
        offset = __shfl_sync(WHOLE_WARP, threadIdx.x % SPLIT, threadIdx.x % 32);
        auto chunk = [=](int i) {
            Chunk result;
            int first = (i / ROWS * SPLIT + threadIdx.x % SPLIT) * CHUNK;
#pragma unroll
            for (int j = 0; j < CHUNK; j++)
                result.at[j] = first + j < LENGTH ? read(i % ROWS, first + j) : Real(0);
            return result;
        };
#pragma unroll 4
        for (int i = HELD; i < ROWS * COLUMNS; i++) overflow[(i - HELD) * THREADS] = chunk(i);
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS && i < HELD; i++) held[i] = chunk(i);
    }

    __device__ static void zero_padding(Chunk (*vectors)[VECTOR_CHUNKS]) {
#pragma unroll 1
        for (int k = LENGTH + threadIdx.x; k < VECTOR_CHUNKS * CHUNK; k += THREADS)
            for (int i = 0; i < AHEAD; i++) ((Real *)vectors[i])[k] = 0;
    }

    // This thread's terms of each row's product with `vector`.
    __device__ __forceinline__ void multiply(const Chunk *vector, Real *sums) const {
        // Four independent sums hide the latency of a multiply-add.
        constexpr int CHAINS = (ROWS + 3) / ROWS;
        Real chains[ROWS][CHAINS] = {};
#pragma unroll
        for (int column = 0; column < COLUMNS; column++) {
            Chunk v = vector[column * SPLIT + offset];
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                int i = column * ROWS + row;
                Chunk w;
                if (i < HELD) w = held[i];
                else w = overflow[(i - HELD) * THREADS];
#pragma unroll
                for (int j = 0; j < CHUNK; j++) chains[row][j % CHAINS] += w.at[j] * v.at[j];
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            sums[row] = chains[row][0];
#pragma unroll
            for (int j = 1; j < CHAINS; j++) sums[row] += chains[row][j];
        }
    }
};

__device__ __forceinline__ Real sum_over_lanes(Real x) {
#pragma unroll
    for (int flip = 1; flip < LANES; flip *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, flip);
    return x;
}

// Threads beyond the last unit repeat it, so that every warp is whole at its shuffles.
__device__ inline Place own_place() {
    return {blockIdx.x, (int)blockIdx.y, min((int)threadIdx.x / LANES, HIDDEN - 1)};
}
__device__ inline bool is_writer() { return threadIdx.x % LANES == 0 && threadIdx.x < LANES * HIDDEN; }

extern "C" __global__ void __launch_bounds__(THREADS, 1) persistent_forward(
    const Layout layout, const Real *__restrict__ inputs, const Real *first_state,
    const Real *__restrict__ all_weights, const Real *biases, const Index *lengths,
    Real *__restrict__ outputs, Real *final_state, Real *__restrict__ gates, Real *__restrict__ history
) {
    typedef Weights<GATES, HIDDEN, LANES> Share;
    __shared__ Chunk hidden[AHEAD][Share::VECTOR_CHUNKS];
    const Place at = own_place();
    const bool writes = is_writer();
    const int length = at.length(layout, lengths), unit = at.unit;
#pragma unroll 1
    for (Index time = length; writes && time < layout.steps; time++)
        Step{}.store(outputs, gates, history, at.row(layout, time), unit);

    const Real *rows = all_weights + (at.direction * GATES * HIDDEN + unit) * HIDDEN;
    const Share weights([=](int gate, int k) { return rows[gate * HIDDEN * HIDDEN + k]; });
    Parts<STATES> state;
    Real input_bias[GATES], hidden_bias[GATES];
#pragma unroll
    for (int i = 0; i < STATES; i++) state.at[i] = at.state(layout, first_state, i);
#pragma unroll
    for (int i = 0; i < GATES; i++)
        input_bias[i] = at.bias(layout, biases, 0, i), hidden_bias[i] = at.bias(layout, biases, 1, i);

    const Index stride = (at.direction ? -1 : 1) * layout.batch * layout.directions;
    Index row = at.row(layout, at.direction ? length - 1 : 0);
    Parts<GATES> fetched[AHEAD] = {};
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
        if (i < length) fetched[i].load(inputs, row + i * stride, unit);
    Share::zero_padding(hidden);
    if (writes) ((Real *)hidden[0])[unit] = state.at[0];
    __syncthreads();

    for (int left = length; left > 0;) {
#pragma unroll
        for (int i = 0; i < AHEAD; i++, left--, row += stride) {
            if (left <= 0) break;
            Real x[GATES], p[GATES];
#pragma unroll
            for (int g = 0; g < GATES; g++) x[g] = fetched[i].at[g] + input_bias[g];
            weights.multiply(hidden[i], p);
#pragma unroll
            for (int g = 0; g < GATES; g++) p[g] = sum_over_lanes(p[g]) + hidden_bias[g];
            const Step step = advance(x, p, state.at);
            if (writes) ((Real *)hidden[(i + 1) % AHEAD])[unit] = state.at[0];
            fetched[i].load(inputs, row + (left > AHEAD ? AHEAD * stride : 0), unit);
            __syncthreads();
            if (writes) step.store(outputs, gates, history, row, unit);
        }
    }
    if (writes) state.store(final_state, at.row(layout, 0), unit);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) persistent_backward(
    const Layout layout, const Real *__restrict__ gates, const Real *__restrict__ history,
    const Real *__restrict__ d_outputs, const Real *d_final, const Real *__restrict__ all_weights,
    const Index *lengths, Real *__restrict__ d_inputs, Real *d_state, Real *__restrict__ d_products
) {
    // Four units pool their threads, so that each value read from shared memory serves four products.
    typedef Weights<4, GATES * HIDDEN, 4 * LANES> Share;
    __shared__ Chunk d_product[AHEAD][Share::VECTOR_CHUNKS];
    const Place at = own_place();
    const bool writes = is_writer();
    const int length = at.length(layout, lengths), unit = at.unit;
#pragma unroll 1
    for (Index time = length; writes && time < layout.steps; time++)
        Gradients{}.store(d_inputs, d_products, at.row(layout, time), unit);

    // A thread's row r is for the unit whose number differs from its own in the bits of r.
    const Real *matrix = all_weights + at.direction * GATES * HIDDEN * HIDDEN;
    const Share weights([=](int r, int k) {
        return matrix[k * HIDDEN + min((int)threadIdx.x / LANES ^ r, HIDDEN - 1)];
    });
    Parts<STATES> d;
#pragma unroll
    for (int i = 0; i < STATES; i++) d.at[i] = at.state(layout, d_final, i);

    const int tick = at.direction ? 1 : -1, start = at.direction ? 0 : length - 1;
    const Index stride = tick * layout.batch * layout.directions, d_stride = tick * layout.other_strides[0];
    Index row = at.row(layout, start), d_output = at.d_output(layout, start);
    // The gradient of a step's output travels in the place of the output.
    Step fetched[AHEAD] = {};
    auto fetch = [&](Step &step, int ahead) {
        step.gates.load(gates, row + ahead * stride, unit);
        step.history.load(history, row + ahead * stride, unit);
        step.output.at[0] = d_outputs[d_output + ahead * d_stride];
    };
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
        if (i < length) fetch(fetched[i], i);
    Slopes slopes = slopes_of(fetched[0]);
    Share::zero_padding(d_product);

    for (int left = length; left > 0;) {
#pragma unroll
        for (int i = 0; i < AHEAD; i++, left--, row += stride, d_output += d_stride) {
            if (left <= 0) break;
            d.at[0] += fetched[i].output.at[0];
            const Gradients gradients = retreat(slopes, d.at);
            if (writes) gradients.product.store((Real *)d_product[i], 0, unit);
            fetch(fetched[i], left > AHEAD ? AHEAD : 0);
            __syncthreads();
            if (writes) gradients.store(d_inputs, d_products, row, unit);
            Real sums[4];
            weights.multiply(d_product[i], sums);
            slopes = slopes_of(fetched[(i + 1) % AHEAD]);
#pragma unroll
            for (int r = 1; r < 4; r++) sums[0] += __shfl_xor_sync(WHOLE_WARP, sums[r], r * LANES);
            Real sum = sum_over_lanes(sums[0]);
            if (sum != sum) sum = careful_product((Real *)d_product[i], matrix + unit, GATES * HIDDEN, HIDDEN);
            d.at[0] += sum;
        }
    }
    if (writes) d.store(d_state, at.row(layout, 0), unit);
}
