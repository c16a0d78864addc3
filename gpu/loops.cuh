// What generated kernels use besides elementwise primitives: folds, indexing and products.

struct Sum { SCALAR T operator()(T a, T b) const { return op_add(a, b); } };
struct Maximum { SCALAR T operator()(T a, T b) const { return op_maximum(a, b); } };
struct Minimum { SCALAR T operator()(T a, T b) const { return op_minimum(a, b); } };

SCALAR T *shared_values() {
    __shared__ T values[256];
    return values;
}

// For lane 0, the fold of the values of LANES threads that lie STEP apart in a block.
template <class Fold, int LANES, int STEP, class T>
__device__ inline T fold_lanes(T value, unsigned lane) {
    if constexpr (LANES > 1) {
        T *values = shared_values<T>();
        values[threadIdx.x] = value;
        __syncthreads();
        for (unsigned half = LANES / 2; half; half /= 2) {
            if (lane < half) values[threadIdx.x] = value = Fold()(value, values[threadIdx.x + half * STEP]);
            __syncthreads();
        }
    }
    return value;
}

SCALAR bool differ(T a, T b) { return op_not_equal(a, b) && !(is_nan(a) && is_nan(b)); }

__device__ inline bool within(long long index, long long size) { return index >= 0 && index < size; }
__device__ inline long long clip(long long x, long long most) { return x < 0 ? 0 : x > most ? most : x; }

// A negative index counts from the end.
__device__ inline long long place(long long index, long long size, bool *out_of_bounds) {
    if (index < 0) index += size;
    if (within(index, size)) return index;
    *out_of_bounds = true;
    return 0;
}

// `order` sorts `places`. The thread at the first write to a place makes all the writes to it.
template <bool ADDS, class T>
__device__ inline void scatter(T *target, const T *values, long long stride, const long long *places,
                               const long long *order, long long at, long long count) {
    const long long here = places[order[at]];
    if (at > 0 && places[order[at - 1]] == here) return;
    T value = target[here];
    for (; at < count && places[order[at]] == here; at++)
        value = ADDS ? op_add(value, values[order[at] * stride]) : values[order[at] * stride];
    target[here] = value;
}

template <class Total, bool CHAIN, class T>
__device__ inline T dot(const T *a, long long a_stride, const T *b, long long b_stride, long long count) {
    Total total = Total();
    for (long long i = 0; i < count; i++) {
        const T x = a[i * a_stride], y = b[i * b_stride];
        total = op_add(total, op_cast<Total>(CHAIN ? op_chain_multiply(x, y) : op_multiply(x, y)));
    }
    return op_cast<T>(total);
}
