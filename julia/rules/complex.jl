# Complex numbers. Inside the reverse pass the gradient of z is d/d(re) - i d/d(im), so that a change
# dz moves the result by real(gradient * dz). The rule of a holomorphic function is then the same as
# for real numbers. `pullback` conjugates what goes in and what comes out.

merge!(COMPLEX_SCALARS, Dict{Symbol,Function}(
    (op => PRIMITIVES[op].scalar for op in (
        :where, :add, :subtract, :negative, :multiply, :chain_multiply, :chain_divide, :absolute,
        :maximum, :minimum, :rint, :equal, :not_equal,
    ))...,
    (op => PRIMITIVES[op].func for op in (
        :sqrt, :log, :sin, :cos, :sinh, :cosh, :arcsin, :arccos, :arctan, :arcsinh, :arccosh, :arctanh,
    ))...,
    :exp => WithinReach(vector_complex_exp, exp, is_moderate_exponent),
    :divide => complex_divide, :power => complex_power, :sign => complex_sign, :expm1 => complex_expm1,
    :log1p => complex_log1p, :log2 => complex_log2, :log10 => complex_log10, :tan => complex_tan,
    :tanh => complex_tanh, :less => complex_less, :less_equal => complex_less_equal,
))

elementwise(:complex, complex, 2; result=complex_dtype)
@diffrule complex(a, b) a real.(dy)
@diffrule complex(a, b) b negative.(imag.(dy))

elementwise(:real, real, 1; dtypes=ComplexFloat, result=real_dtype)
@diffrule real(z) z dy

elementwise(:imag, imag, 1; dtypes=ComplexFloat, result=real_dtype)
@diffrule imag(z) z complex.(0, negative.(dy))

elementwise(:conjugate, conj, 1; dtypes=ComplexFloat)
@diffrule conj(z) z conj.(dy)

"The conjugate of an array of any dtype, or of each array in a tuple."
function conjugated(x::Traced)::Traced
    x.id != ZERO && any(t -> t.dtype <: Complex, leaf_types(x.type)) || return x
    x.type isa ArrayType && return conj.(x)
    return make_tuple(x.builder, Traced[conjugated(getindex(x, i - 1)) for i in eachindex(element_types(x))])
end

"The discrete Fourier transform along the last axis, unscaled, with this `sign` in its exponent."
@primitive fft(z::ArrayType, sign::Int) = begin
    @expect z.dtype <: Complex && !isempty(z.shape) && abs(sign) == 1 "fft is not defined on $z"
    z
end
@diffrule fft(z, sign) z fft(dy, sign)  # its matrix is symmetric
