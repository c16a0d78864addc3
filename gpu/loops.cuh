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

// Writes through indices. `order` sorts their `places` stably, so the writes to one place are a run.
struct Writes {
    const long long *places, *order;
    long long count;
    __device__ long long place(long long at) const { return places[order[at]]; }
};

// The last write of a run wins.
SCALAR void write_last(T *target, const T *values, long long stride, Writes writes, long long at) {
    if (at + 1 == writes.count || writes.place(at + 1) != writes.place(at))
        target[writes.place(at)] = values[writes.order[at] * stride];
}

// Runs are summed by a tree. A node of level 1 spans FAN writes, and one of each further level FAN
// nodes. It holds the sum of those of its writes that belong to the same run as its first.
constexpr long long FAN = 32;

// `total`, plus the writes to `here` from `at` to the end of their node. It moves `at` past them.
template <class Total, class T>
__device__ inline Total add_writes(Total total, const T *values, long long stride, Writes writes,
                                   long long here, long long &at) {
    do total = op_add(total, op_cast<Total>(values[writes.order[at] * stride]));
    while (++at < writes.count && at % FAN && writes.place(at) == here);
    return total;
}

// The same for the nodes of a level, of `span` writes each, up to the end of their parent.
SCALAR T add_nodes(T total, const T *level, long long width, long long span, Writes writes,
                   long long here, long long &at) {
    for (; at * span < writes.count && at % FAN && writes.place(at * span) == here; at++)
        total = op_add(total, level[at * width]);
    return total;
}

template <class Total, class T>
__device__ inline Total lowest_node(const T *values, long long stride, Writes writes, long long node) {
    long long at = node * FAN;
    // Adding to -0 changes no number, not even the sign of a zero.
    return add_writes(op_negative(Total()), values, stride, writes, writes.place(at), at);
}

SCALAR T higher_node(const T *below, long long width, long long span, Writes writes, long long node) {
    const long long first = node * FAN;
    long long at = first + 1;
    return add_nodes(below[first * width], below, width, span, writes, writes.place(first * span), at);
}

// The thread at the start of a run climbs the tree, whose levels follow one another in `nodes`.
template <class Total, class T>
__device__ inline void add_run(T *target, const T *values, long long stride, const Total *nodes,
                               long long width, Writes writes, long long at) {
    const long long here = writes.place(at);
    if (at > 0 && writes.place(at - 1) == here) return;
    Total total = add_writes(op_cast<Total>(target[here]), values, stride, writes, here, at);
    for (long long span = 1; at % FAN == 0 && at * span < writes.count;) {
        at /= FAN, span *= FAN;
        total = add_nodes(total, nodes, width, span, writes, here, at);
        nodes += (writes.count + span - 1) / span * width;
    }
    target[here] = op_cast<T>(total);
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
