// One step of each recurrent cell and of its gradient, for one hidden unit.
// julia/nn/recurrence.jl describes the arrays. variants.py defines REAL, CELL and HIDDEN.

typedef REAL Real;
typedef long long Index;

#define TANH 0
#define RELU 1
#define GRU 2
#define LSTM 3

constexpr int GATES = CELL == LSTM ? 4 : CELL == GRU ? 3 : 1;
constexpr int STATES = CELL == LSTM ? 2 : 1;
constexpr int HISTORY = CELL == LSTM || CELL == GRU ? 2 : 1;

constexpr unsigned WHOLE_WARP = 0xffffffffu;

// What one instruction can load.
constexpr int CHUNK = 16 / sizeof(Real);
struct __align__(16) Chunk { Real at[CHUNK]; };

// Strides count elements. Arrays that have none here are contiguous.
struct Layout {
    Index steps, batch, directions, length_stride;
    Index state_strides[3];  // of the first state, or of the gradient of the last
    Index other_strides[4];  // of the biases, or of the gradient of the outputs
};

// A unit of one direction of one sequence.
struct Place {
    Index sequence;
    int direction, unit;

    // Where a step of this sequence and direction comes in an array of (steps, batch, directions).
    __device__ Index row(const Layout &layout, Index time) const {
        return (time * layout.batch + sequence) * layout.directions + direction;
    }
    __device__ Index length(const Layout &layout, const Index *lengths) const {
        return min(max(lengths[sequence * layout.length_stride], (Index)0), layout.steps);
    }
    __device__ Real state(const Layout &layout, const Real *array, int part) const {
        const Index *by = layout.state_strides;
        return array[sequence * by[0] + direction * by[1] + (part * HIDDEN + unit) * by[2]];
    }
    __device__ Real bias(const Layout &layout, const Real *biases, int which, int gate) const {
        const Index *by = layout.other_strides;
        return biases[which * by[0] + direction * by[1] + (gate * HIDDEN + unit) * by[2]];
    }
    __device__ Index d_output(const Layout &layout, Index time) const {
        const Index *by = layout.other_strides;
        return time * by[0] + sequence * by[1] + direction * by[2] + unit * by[3];
    }
};

// A unit's entries in a row of N * HIDDEN.
template <int N> struct Parts {
    Real at[N];

    __device__ void load(const Real *array, Index row, int unit) {
#pragma unroll
        for (int i = 0; i < N; i++) at[i] = array[row * (N * HIDDEN) + unit + i * HIDDEN];
    }
    __device__ void store(Real *array, Index row, int unit) const {
#pragma unroll
        for (int i = 0; i < N; i++) array[row * (N * HIDDEN) + unit + i * HIDDEN] = at[i];
    }
};

__device__ inline float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
__device__ inline double sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }
__device__ inline float squash(float x) { return tanhf(x); }
__device__ inline double squash(double x) { return tanh(x); }

// The product of the chain rule: zero times anything is zero.
__device__ inline Real times(Real a, Real b) { return a == 0 || b == 0 ? Real(0) : a * b; }

// What a step leaves in memory. That is all zeros at and after a sequence's length.
struct Step {
    Parts<1> output;
    Parts<GATES> gates;
    Parts<HISTORY> history;

    __device__ void store(Real *outputs, Real *all_gates, Real *histories, Index row, int unit) const {
        output.store(outputs, row, unit);
        gates.store(all_gates, row, unit);
        history.store(histories, row, unit);
    }
};

// `x` and `p` are the projections of the input and of the hidden state, with their biases.
__device__ __forceinline__ Step advance(const Real *x, const Real *p, Real *state) {
    Real h = state[0];
#if CELL == LSTM
    Real enter = sigmoid(x[0] + p[0]), forget = sigmoid(x[1] + p[1]), c = state[1];
    Real fresh = squash(x[2] + p[2]), output = sigmoid(x[3] + p[3]);
    state[1] = forget * c + enter * fresh;
    state[0] = output * squash(state[1]);
    return {{{state[0]}}, {{enter, forget, fresh, output}}, {{h, c}}};
#elif CELL == GRU
    Real reset = sigmoid(x[0] + p[0]), update = sigmoid(x[1] + p[1]);
    Real fresh = squash(x[2] + reset * p[2]);
    state[0] = fresh + update * (h - fresh);
    return {{{state[0]}}, {{reset, update, fresh}}, {{h, p[2]}}};
#else
    Real sum = x[0] + p[0];
    state[0] = CELL == TANH ? squash(sum) : sum <= 0 ? Real(0) : sum;
    return {{{state[0]}}, {{state[0]}}, {{h}}};
#endif
}

// The gradients of a step's two projections, which differ only in a GRU.
struct Gradients {
    Parts<GATES> input, product;

    __device__ void store(Real *d_inputs, Real *d_products, Index row, int unit) const {
        input.store(d_inputs, row, unit);
        if (CELL == GRU) product.store(d_products, row, unit);
    }
};

// The partial derivatives of a step. They need no gradient, so they can be computed ahead of it.
struct Slopes { Real gate[GATES], carry, inner; };

__device__ __forceinline__ Slopes slopes_of(const Step &step) {
    const Real *gates = step.gates.at;
#if CELL == LSTM
    Real enter = gates[0], forget = gates[1], fresh = gates[2], output = gates[3];
    Real c = step.history.at[1], squashed = squash(forget * c + enter * fresh);
    return {{fresh * (enter * (1 - enter)), c * (forget * (1 - forget)), enter * (1 - fresh * fresh),
             squashed * (output * (1 - output))},
            forget, output * (1 - squashed * squashed)};
#elif CELL == GRU
    Real reset = gates[0], update = gates[1], fresh = gates[2];
    Real h = step.history.at[0], p_fresh = step.history.at[1];
    return {{p_fresh * (reset * (1 - reset)), (h - fresh) * (update * (1 - update)),
             (1 - update) * (1 - fresh * fresh)},
            update, reset};
#else
    return {{CELL == TANH ? 1 - gates[0] * gates[0] : Real(!(gates[0] <= 0))}, 0, 0};
#endif
}

// `d` is the gradient of the next state. It becomes that of the state, by all but its projection.
__device__ __forceinline__ Gradients retreat(const Slopes &slopes, Real *d) {
    const Real dh = d[0], *gate = slopes.gate;
#if CELL == LSTM
    Real dc = d[1] + times(dh, slopes.inner);
    Parts<4> dx = {{times(dc, gate[0]), times(dc, gate[1]), times(dc, gate[2]), times(dh, gate[3])}};
    d[0] = 0, d[1] = times(dc, slopes.carry);
    return {dx, dx};
#elif CELL == GRU
    Real d_fresh = times(dh, gate[2]), d_update = times(dh, gate[1]), d_reset = times(d_fresh, gate[0]);
    d[0] = times(dh, slopes.carry);
    return {{{d_reset, d_update, d_fresh}}, {{d_reset, d_update, times(d_fresh, slopes.inner)}}};
#else
    Parts<1> dx = {{times(dh, gate[0])}};
    d[0] = 0;
    return {dx, dx};
#endif
}

// `vector` times a column of weights by the chain rule's product, for when the plain one gave NaN.
__device__ inline Real careful_product(const Real *vector, const Real *column, int count, int stride) {
    Real sum = 0;
#pragma unroll 1
    for (int k = 0; k < count && sum == sum; k++) sum += times(vector[k], column[(Index)k * stride]);
    return sum;
}
