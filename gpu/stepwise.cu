// A recurrence whose weights do not fit on chip, with one launch a step: the product and the cell.
// A block has SEQUENCES sequences and UNITS units, and each warp an 8 x 8 tile of one gate's product.
//
//   panels (directions, GATES, units, PADDED)    the weights, transposed for the backward pass
//   vectors (2, directions, sequences, 1 or GATES, PADDED)    what one launch hands to the next
//
// Both are padded with zeros to whole blocks, so the product needs no bounds.
// variants.py defines SEQUENCES, UNITS, PADDED and THREADS.

constexpr int TILE = 8, TILES = SEQUENCES / TILE * (UNITS / TILE);
static_assert(THREADS == 32 * GATES * TILES && PADDED % (32 * CHUNK) == 0, "");

// Each lane passes half of its COUNT sums to another, and adds what it gets to the other half.
template <int COUNT> __device__ __forceinline__ void fold(Real *sums, int lane) {
    const bool is_upper = lane & COUNT / 4;
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) {
        Real low = sums[i], high = sums[i + COUNT / 2];
        sums[i] = (is_upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, is_upper ? low : high, COUNT / 4);
    }
}

// Where a sequence starts in `vectors`, which has PARTS rows for each.
template <int PARTS> __device__ Index vector_start(Index launch, Index sequence) {
    return (((launch & 1) * gridDim.z + blockIdx.z) * gridDim.x * SEQUENCES + sequence) * (PARTS * PADDED);
}

__device__ inline Index panel_start(int gate, int unit) {
    return ((Index)(blockIdx.z * GATES + gate) * gridDim.y * UNITS + unit) * PADDED;
}

// The block's products of each gate's panel with the vectors that the launch before this one left.
template <int PARTS> __device__ __forceinline__ void multiply(
    const Real *__restrict__ panels, const Real *vectors, Index launch, Real (*products)[SEQUENCES][UNITS]
) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, gate = warp / TILES;
    const int sequence = warp % TILES / (UNITS / TILE) * TILE, unit = warp % (UNITS / TILE) * TILE;
    const Index start = vector_start<PARTS>(launch - 1, (Index)blockIdx.x * SEQUENCES + sequence);
    const Chunk *left = (const Chunk *)(vectors + start + gate % PARTS * PADDED);
    const Chunk *right = (const Chunk *)(panels + panel_start(gate, blockIdx.y * UNITS + unit));
    // The lanes split the inner axis, so that each load of a warp is one contiguous run.
    Real sums[TILE * TILE] = {};
#pragma unroll 1
    for (int k = lane; k < PADDED / CHUNK; k += 32) {
        Chunk v[TILE];
#pragma unroll
        for (int i = 0; i < TILE; i++) v[i] = left[k + i * (PARTS * PADDED / CHUNK)];
#pragma unroll
        for (int j = 0; j < TILE; j++) {
            const Chunk w = right[k + j * (PADDED / CHUNK)];
#pragma unroll
            for (int c = 0; c < CHUNK; c++)
#pragma unroll
                for (int i = 0; i < TILE; i++) sums[i * TILE + j] += v[i].at[c] * w.at[c];
        }
    }
    fold<64>(sums, lane), fold<32>(sums, lane), fold<16>(sums, lane), fold<8>(sums, lane), fold<4>(sums, lane);
    Real *pair = &products[gate][sequence + 2 * lane / TILE][unit + 2 * lane % TILE];
    pair[0] = sums[0], pair[1] = sums[1];
}

__device__ inline Place place_of(int cell) {
    return {(Index)blockIdx.x * SEQUENCES + cell / UNITS, (int)blockIdx.z, (int)blockIdx.y * UNITS + cell % UNITS};
}

// Launch 0 only takes in the first state, and launch n runs the n-th step.
extern "C" __global__ void __launch_bounds__(THREADS, 1) stepwise_forward(
    const Layout layout, const Real *__restrict__ inputs, const Real *first_state,
    const Real *__restrict__ panels, const Real *biases, const Index *lengths, Real *outputs,
    Real *final_state, Real *gates, Real *history, Real *vectors, Index launch
) {
    __shared__ Real products[GATES][SEQUENCES][UNITS];
    if (launch) multiply<1>(panels, vectors, launch, products);
    __syncthreads();
    for (int cell = threadIdx.x; cell < SEQUENCES * UNITS; cell += THREADS) {
        const Place at = place_of(cell);
        if (at.sequence >= layout.batch || at.unit >= HIDDEN) continue;
        Parts<STATES> state;
        if (launch) {
            const Index time = at.direction ? layout.steps - launch : launch - 1, row = at.row(layout, time);
            Parts<GATES> x, p;
            x.load(inputs, row, at.unit);
            state.load(final_state, at.row(layout, 0), at.unit);
#pragma unroll
            for (int g = 0; g < GATES; g++) {
                x.at[g] += at.bias(layout, biases, 0, g);
                p.at[g] = products[g][cell / UNITS][cell % UNITS] + at.bias(layout, biases, 1, g);
            }
            const Step step = time < at.length(layout, lengths) ? advance(x.at, p.at, state.at) : Step{};
            step.store(outputs, gates, history, row, at.unit);
        } else {
#pragma unroll
            for (int i = 0; i < STATES; i++) state.at[i] = at.state(layout, first_state, i);
        }
        state.store(final_state, at.row(layout, 0), at.unit);
        vectors[vector_start<1>(launch, at.sequence) + at.unit] = state.at[0];
    }
}

// Each launch adds the product for the step that the one before it undid, and undoes the next.
extern "C" __global__ void __launch_bounds__(THREADS, 1) stepwise_backward(
    const Layout layout, const Real *__restrict__ gates, const Real *__restrict__ history,
    const Real *__restrict__ d_outputs, const Real *d_final, const Real *__restrict__ panels,
    const Index *lengths, Real *d_inputs, Real *d_state, Real *d_products, Real *vectors, Index launch
) {
    __shared__ Real products[GATES][SEQUENCES][UNITS];
    if (launch) multiply<GATES>(panels, vectors, launch, products);
    __syncthreads();
    for (int cell = threadIdx.x; cell < SEQUENCES * UNITS; cell += THREADS) {
        const Place at = place_of(cell);
        if (at.sequence >= layout.batch || at.unit >= HIDDEN) continue;
        Parts<STATES> d;
        if (launch) {
            d.load(d_state, at.row(layout, 0), at.unit);
            const Real *earlier = vectors + vector_start<GATES>(launch - 1, at.sequence);
#pragma unroll
            for (int g = 0; g < GATES; g++) {
                Real sum = products[g][cell / UNITS][cell % UNITS];
                if (sum != sum)
                    sum = careful_product(earlier + g * PADDED, panels + panel_start(g, at.unit), HIDDEN, 1);
                d.at[0] += sum;
            }
        } else {
#pragma unroll
            for (int i = 0; i < STATES; i++) d.at[i] = at.state(layout, d_final, i);
        }
        if (launch < layout.steps) {
            const Index time = at.direction ? launch : layout.steps - 1 - launch, row = at.row(layout, time);
            Gradients gradients = {};
            if (time < at.length(layout, lengths)) {
                Step step;
                step.gates.load(gates, row, at.unit);
                step.history.load(history, row, at.unit);
                d.at[0] += d_outputs[at.d_output(layout, time)];
                gradients = retreat(slopes_of(step), d.at);
            }
            gradients.store(d_inputs, d_products, row, at.unit);
            Real *next = vectors + vector_start<GATES>(launch, at.sequence) + at.unit;
#pragma unroll
            for (int g = 0; g < GATES; g++) next[g * PADDED] = gradients.product.at[g];
        }
        d.store(d_state, at.row(layout, 0), at.unit);
    }
}
