// The elementwise primitives on real numbers, with NumPy's results. NVRTC has no standard headers.

#define SCALAR template <class T> __device__ inline

template <class T> struct Kind { static constexpr bool is_float = false, is_bool = false; };
template <> struct Kind<float> { static constexpr bool is_float = true, is_bool = false; };
template <> struct Kind<double> { static constexpr bool is_float = true, is_bool = false; };
template <> struct Kind<bool> { static constexpr bool is_float = false, is_bool = true; };

// Integers wrap around in this type, where signed ones would overflow.
typedef unsigned long long Word;

__device__ inline double infinity() { return __longlong_as_double(0x7ff0000000000000ll); }
__device__ inline double not_a_number() { return __longlong_as_double(0x7ff8000000000000ll); }

SCALAR bool is_nan(T x) { return x != x; }
SCALAR bool is_zero(T x) { return x == 0; }
SCALAR bool is_infinite(T x) { return fabs(x) == (T)infinity(); }
SCALAR bool is_finite(T x) { return fabs(x) < (T)infinity(); }

// Out of range, a float gives what it does on x86.
__device__ inline long long whole_part(double x) {
    return fabs(x) < 9223372036854775808.0 ? (long long)x : -9223372036854775807ll - 1;
}

template <class To> struct Cast {
    template <class From> __device__ static To of(From x) {
        if constexpr (Kind<To>::is_bool) return x != 0;
        else if constexpr (Kind<To>::is_float || !Kind<From>::is_float) return (To)x;
        else if ((To)-1 > 0 && x >= 9223372036854775808.0) return (To)whole_part(x - 18446744073709551616.0);
        else return (To)whole_part(x);
    }
};
template <class To, class From> __device__ inline To op_cast(From x) { return Cast<To>::of(x); }

#define ARITHMETIC(name, sign)                          \
    SCALAR T op_##name(T a, T b) {                      \
        if constexpr (Kind<T>::is_float) return a sign b; \
        else return (T)((Word)a sign (Word)b);          \
    }
ARITHMETIC(add, +) ARITHMETIC(subtract, -) ARITHMETIC(multiply, *)

SCALAR T op_negative(T x) {
    if constexpr (Kind<T>::is_float) return -x;
    else return (T)(0 - (Word)x);
}
SCALAR T op_divide(T a, T b) { return a / b; }
SCALAR T op_chain_multiply(T a, T b) { return is_zero(a) || is_zero(b) ? T() : op_multiply(a, b); }
SCALAR T op_chain_divide(T a, T b) { return is_zero(a) || is_infinite(b) ? T() : op_divide(a, b); }

SCALAR T op_power(T a, T b) {
    if constexpr (Kind<T>::is_float) {
        return b == 2 ? a * a : b == 1 ? a : pow(a, b);
    } else {
        Word result = b >= 0, base = a;  // the tracer guards against negative exponents
        for (; b > 0; b /= 2, base *= base) result *= b % 2 ? base : 1;
        return (T)result;
    }
}

SCALAR T op_remainder(T a, T b) {
    T rest;
    if constexpr (Kind<T>::is_float) {
        if ((rest = fmod(a, b)) == 0) return copysign((T)0, b);
    } else {
        if (b == 0 || (b < 0 && b == (T)-1) || (rest = a % b) == 0) return 0;
    }
    return (rest < 0) != (b < 0) ? rest + b : rest;
}

SCALAR T op_floor_divide(T a, T b) {
    if constexpr (Kind<T>::is_float) {
        if (b == 0) return a / b;
        const T rest = fmod(a, b), quotient = rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
        return quotient == 0 ? copysign((T)0, a / b) : quotient;
    } else {
        if (b == 0) return 0;
        return b < 0 && b == (T)-1 ? op_negative(a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
    }
}

#define UNARY(name, function) SCALAR T op_##name(T x) { return function(x); }
UNARY(sqrt, sqrt) UNARY(cbrt, cbrt) UNARY(exp, exp) UNARY(expm1, expm1) UNARY(log, log)
UNARY(log1p, log1p) UNARY(log2, log2) UNARY(log10, log10) UNARY(sin, sin) UNARY(cos, cos)
UNARY(tan, tan) UNARY(arcsin, asin) UNARY(arccos, acos) UNARY(arctan, atan) UNARY(sinh, sinh)
UNARY(cosh, cosh) UNARY(tanh, tanh) UNARY(arcsinh, asinh) UNARY(arccosh, acosh) UNARY(arctanh, atanh)
UNARY(erf, erf) UNARY(erfc, erfc) UNARY(real, ) UNARY(conjugate, )

#define ROUNDING(name)                                  \
    SCALAR T op_##name(T x) {                           \
        if constexpr (Kind<T>::is_float) return name(x); \
        else return x;                                  \
    }
ROUNDING(floor) ROUNDING(ceil) ROUNDING(trunc) ROUNDING(rint)

SCALAR T op_hypot(T a, T b) { return hypot(a, b); }
SCALAR T op_arctan2(T a, T b) { return atan2(a, b); }
SCALAR T op_logaddexp(T a, T b) {
    if (a == b) return a + (T)0.6931471805599453;
    return (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

SCALAR T op_absolute(T x) {
    if constexpr (Kind<T>::is_float) return fabs(x);
    else return x < 0 ? op_negative(x) : x;
}
SCALAR T op_sign(T x) { return x > 0 ? (T)1 : x < 0 ? (T)-1 : x == 0 ? (T)0 : x; }

SCALAR bool op_less(T a, T b) { return a < b; }
SCALAR bool op_less_equal(T a, T b) { return a <= b; }
SCALAR bool op_equal(T a, T b) { return a == b; }
SCALAR bool op_not_equal(T a, T b) { return !op_equal(a, b); }
SCALAR T op_maximum(T a, T b) { return op_less(b, a) || is_nan(a) ? a : b; }
SCALAR T op_minimum(T a, T b) { return op_less(a, b) || is_nan(a) ? a : b; }
SCALAR T op_where(bool chosen, T a, T b) { return chosen ? a : b; }

SCALAR T op_bitwise_and(T a, T b) { return a & b; }
SCALAR T op_bitwise_or(T a, T b) { return a | b; }
SCALAR T op_bitwise_xor(T a, T b) { return a ^ b; }
SCALAR T op_invert(T x) {
    if constexpr (Kind<T>::is_bool) return !x;
    else return ~x;
}

SCALAR T op_gammaln(T x) { return is_infinite(x) ? x : (T)lgamma((double)x); }

// The same series as in julia/math/special.jl.
SCALAR T positive_polygamma(int n, T x) {
    const T bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
    T total = 0, factorial = 1;
    for (; x < 15 + n; x += 1) total += pow(x, -1. - n);
    total += (n == 0 ? -log(x) : pow(x, -1. * n) / n) + pow(x, -1. - n) / 2;
    T term = (n + 1) * pow(x, -2. - n) / 2;
    for (int k = 2; k <= 14; k += 2) {
        total += bernoulli[k / 2 - 1] * term;
        term *= (T)(n + k) * (n + k + 1) / ((k + 1) * (k + 2)) / (x * x);
    }
    for (int i = 2; i <= n; i++) factorial *= i;
    return (n % 2 ? factorial : -factorial) * total;
}

// The derivative of order n of the cotangent, as a polynomial in its value c.
SCALAR T cot_derivative(int n, T c) {
    T terms[104] = {0, 1}, total = 0;
    for (int order = 1; order <= n; order++) {
        T below = 0;
        for (int i = 0; i <= order + 1; i++) {
            const T old = terms[i];
            terms[i] = -(i - 1) * below - (i + 1) * terms[i + 1];
            below = old;
        }
    }
    for (int i = n + 1; i >= 0; i--) total = total * c + terms[i];
    return total;
}

SCALAR T op_polygamma(T order, T x) {
    if (is_nan(x) || !(order >= 0 && order <= 100 && order == floor(order))) return not_a_number();
    const int n = order;
    const double y = x;
    if (y > 0) return positive_polygamma(n, y);
    if (y == floor(y)) return n % 2 ? infinity() : y == 0 ? -1 / y : not_a_number();
    const double reflection = pow(3.141592653589793, n + 1.) * cot_derivative(n, cospi(y) / sinpi(y));
    return (n % 2 ? -1 : 1) * positive_polygamma(n, 1 - y) - reflection;
}
