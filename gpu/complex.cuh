// The elementwise primitives on complex numbers. Transcendental ones work in double precision.

template <class T> struct alignas(2 * sizeof(T)) Complex { T re, im; };
typedef Complex<double> Wide;

#define COMPLEX template <class T> __device__ inline Complex<T>

SCALAR bool is_nan(Complex<T> z) { return is_nan(z.re) || is_nan(z.im); }
SCALAR bool is_zero(Complex<T> z) { return z.re == 0 && z.im == 0; }
SCALAR bool is_infinite(Complex<T> z) { return is_infinite(z.re) || is_infinite(z.im); }
SCALAR bool is_finite(Complex<T> z) { return is_finite(z.re) && is_finite(z.im); }

template <class T> struct Cast<Complex<T>> {
    template <class From> __device__ static Complex<T> of(From x) { return {(T)x, 0}; }
    template <class From> __device__ static Complex<T> of(Complex<From> z) { return {(T)z.re, (T)z.im}; }
};
template <class To> struct FromComplex {
    template <class T> __device__ static To of(Complex<T> z) {
        if constexpr (Kind<To>::is_bool) return !is_zero(z);
        else return Cast<To>::of(z.re);
    }
};
template <class T> struct FromComplex<Complex<T>> : Cast<Complex<T>> {};
template <class To, class T> __device__ inline To op_cast(Complex<T> z) { return FromComplex<To>::of(z); }

COMPLEX op_complex(T re, T im) { return {re, im}; }
SCALAR T op_real(Complex<T> z) { return z.re; }
SCALAR T op_imag(Complex<T> z) { return z.im; }
SCALAR T op_absolute(Complex<T> z) { return hypot(z.re, z.im); }
COMPLEX op_conjugate(Complex<T> z) { return {z.re, -z.im}; }
COMPLEX op_negative(Complex<T> z) { return {-z.re, -z.im}; }
COMPLEX op_rint(Complex<T> z) { return {rint(z.re), rint(z.im)}; }
COMPLEX op_add(Complex<T> a, Complex<T> b) { return {a.re + b.re, a.im + b.im}; }
COMPLEX op_subtract(Complex<T> a, Complex<T> b) { return {a.re - b.re, a.im - b.im}; }
COMPLEX op_multiply(Complex<T> a, Complex<T> b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// Smith's algorithm, which scales by the larger part of the divisor.
COMPLEX op_divide(Complex<T> a, Complex<T> b) {
    if (is_zero(b)) return {a.re / fabs(b.re), a.im / fabs(b.re)};
    if (fabs(b.re) >= fabs(b.im)) {
        const T ratio = b.im / b.re, scale = 1 / (b.re + b.im * ratio);
        return {(a.re + a.im * ratio) * scale, (a.im - a.re * ratio) * scale};
    }
    const T ratio = b.re / b.im, scale = 1 / (b.im + b.re * ratio);
    return {(a.re * ratio + a.im) * scale, (a.im * ratio - a.re) * scale};
}

SCALAR bool op_equal(Complex<T> a, Complex<T> b) { return a.re == b.re && a.im == b.im; }
SCALAR bool op_less(Complex<T> a, Complex<T> b) {
    return (a.re < b.re && !is_nan(a.im) && !is_nan(b.im)) || (a.re == b.re && a.im < b.im);
}
SCALAR bool op_less_equal(Complex<T> a, Complex<T> b) { return op_less(a, b) || op_equal(a, b); }

COMPLEX op_sign(Complex<T> z) {
    const T size = op_absolute(z), nan = not_a_number();
    if (size == 0) return {0, 0};
    if (is_infinite(z.re)) return is_infinite(z.im) ? Complex<T>{nan, nan} : Complex<T>{op_sign(z.re), 0};
    return is_infinite(z.im) ? Complex<T>{0, op_sign(z.im)} : Complex<T>{z.re / size, z.im / size};
}
COMPLEX phase(Complex<T> z) { return is_zero(z) ? Complex<T>{1, 0} : op_sign(z); }

namespace wide {

#define WIDE(name) __device__ inline Wide name(Wide z)

// A zero stays one beside an overflow.
__device__ inline double times(double large, double factor) { return factor == 0 ? factor : large * factor; }

WIDE(swapped) { return {z.im, z.re}; }
WIDE(root) {
    if (is_infinite(z.im)) return {infinity(), z.im};
    if (is_zero(z)) return {0, z.im};
    const double scale = fmax(fabs(z.re), fabs(z.im)) > 1 ? 0.5 : 4294967296.0;
    const double x = z.re * scale * scale, y = z.im * scale * scale;
    const double large = sqrt((fabs(x) + hypot(x, y)) / 2) / scale, small = fabs(z.im) / large / 2;
    return z.re >= 0 ? Wide{large, copysign(small, z.im)} : Wide{small, copysign(large, z.im)};
}
WIDE(exponential) { return {exp(z.re) * cos(z.im), times(exp(z.re), sin(z.im))}; }
WIDE(exponential_minus_1) {
    const double half = sin(z.im / 2);
    return {expm1(z.re) * cos(z.im) - 2 * half * half, exp(z.re) * sin(z.im)};
}
WIDE(logarithm) {
    const double size = op_absolute(z), large = fmax(fabs(z.re), fabs(z.im)), small = fmin(fabs(z.re), fabs(z.im));
    const bool cancels = size > 0.7 && size < 1.7;
    return {cancels ? log1p((large - 1) * (large + 1) + small * small) / 2 : log(size), atan2(z.im, z.re)};
}
WIDE(logarithm_of_1_plus) { return logarithm({1 + z.re, z.im}); }
WIDE(binary_logarithm) { return z = logarithm(z), Wide{z.re / log(2.), z.im / log(2.)}; }
WIDE(decimal_logarithm) { return z = logarithm(z), Wide{z.re / log(10.), z.im / log(10.)}; }

WIDE(hyperbolic_sine) { return {sinh(z.re) * cos(z.im), times(cosh(z.re), sin(z.im))}; }
WIDE(hyperbolic_cosine) { return {cosh(z.re) * cos(z.im), times(sinh(z.re), sin(z.im))}; }
WIDE(hyperbolic_tangent) {
    if (fabs(z.re) > 22) return {copysign(1., z.re), 2 * sin(2 * z.im) * exp(-2 * fabs(z.re))};
    const double t = tan(z.im), beta = 1 + t * t, s = sinh(z.re), scale = 1 + beta * s * s;
    return {beta * cosh(z.re) * s / scale, t / scale};
}
WIDE(sine) { return swapped(hyperbolic_sine(swapped(z))); }
WIDE(cosine) { return hyperbolic_cosine({-z.im, z.re}); }
WIDE(tangent) { return swapped(hyperbolic_tangent(swapped(z))); }

// Kahan's formulas, in which the sign of a zero picks the side of a branch cut.
WIDE(inverse_sine) {
    const Wide a = root({1 - z.re, -z.im}), b = root({1 + z.re, z.im});
    return {atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re)};
}
WIDE(inverse_cosine) {
    const Wide a = root({1 - z.re, -z.im}), b = root({1 + z.re, z.im});
    return {2 * atan2(a.re, b.re), asinh(b.re * a.im - b.im * a.re)};
}
WIDE(inverse_hyperbolic_cosine) {
    const Wide a = root({z.re - 1, z.im}), b = root({z.re + 1, z.im});
    return {asinh(a.re * b.re + a.im * b.im), 2 * atan2(a.im, b.re)};
}
WIDE(inverse_hyperbolic_tangent) {
    const double x = fabs(z.re), y = z.im, re = log1p(4 * x / ((1 - x) * (1 - x) + y * y)) / 4;
    return {copysign(re, z.re), atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2};
}
WIDE(inverse_hyperbolic_sine) { return swapped(inverse_sine(swapped(z))); }
WIDE(inverse_tangent) { return swapped(inverse_hyperbolic_tangent(swapped(z))); }

}  // namespace wide

#define IN_DOUBLE(name, function) \
    COMPLEX op_##name(Complex<T> z) { return op_cast<Complex<T>>(wide::function(op_cast<Wide>(z))); }
IN_DOUBLE(sqrt, root) IN_DOUBLE(exp, exponential) IN_DOUBLE(expm1, exponential_minus_1)
IN_DOUBLE(log, logarithm) IN_DOUBLE(log1p, logarithm_of_1_plus)
IN_DOUBLE(log2, binary_logarithm) IN_DOUBLE(log10, decimal_logarithm)
IN_DOUBLE(sin, sine) IN_DOUBLE(cos, cosine) IN_DOUBLE(tan, tangent)
IN_DOUBLE(sinh, hyperbolic_sine) IN_DOUBLE(cosh, hyperbolic_cosine) IN_DOUBLE(tanh, hyperbolic_tangent)
IN_DOUBLE(arcsin, inverse_sine) IN_DOUBLE(arccos, inverse_cosine) IN_DOUBLE(arctan, inverse_tangent)
IN_DOUBLE(arcsinh, inverse_hyperbolic_sine) IN_DOUBLE(arccosh, inverse_hyperbolic_cosine)
IN_DOUBLE(arctanh, inverse_hyperbolic_tangent)

// Small whole powers are products, so that they are exact where those are.
COMPLEX op_power(Complex<T> a, Complex<T> b) {
    const T nan = not_a_number();
    Complex<T> result = {1, 0};
    if (is_zero(b)) return result;
    if (is_zero(a)) return b.re > 0 ? Complex<T>{0, 0} : Complex<T>{nan, nan};
    if (b.im != 0 || b.re != floor(b.re) || fabs(b.re) >= 100)
        return op_cast<Complex<T>>(op_exp(op_multiply(op_cast<Wide>(b), op_log(op_cast<Wide>(a)))));
    for (int n = fabs(b.re); n; n /= 2, a = op_multiply(a, a))
        if (n % 2) result = op_multiply(result, a);
    return b.re < 0 ? op_divide(Complex<T>{1, 0}, result) : result;
}
