"""The functions of NumPy, and the members of ndarray, that are not differentiable, and why.

A name is that within `numpy`. test_coverage.py checks every claim that is made here.
"""


def by_name(groups):
    return {name: reason for reason, names in groups.items() for name in names.split()}


#: These work on differentiated values, as an expression in test_numpy_functions.py has to show.
CONSTANT = by_name(
    {
        "A step function": """
            around ceil fix floor floor_divide rint round sign spacing trunc ndarray.round
        """,
        "Gives booleans": """
            all allclose any array_equal array_equiv equal greater greater_equal in1d isclose
            iscomplex isfinite isin isinf isnan isneginf isposinf isreal less less_equal logical_and
            logical_not logical_or logical_xor not_equal signbit ndarray.all ndarray.any
        """,
        "Gives indices or counts": """
            argmax argmin argpartition argsort argwhere count_nonzero digitize flatnonzero lexsort
            nanargmax nanargmin nonzero searchsorted linalg.matrix_rank ndarray.argmax
            ndarray.argmin ndarray.argpartition ndarray.argsort ndarray.nonzero ndarray.searchsorted
        """,
        "Reads only the shape, the dtype or the layout": """
            can_cast common_type diag_indices_from einsum_path empty_like info iscomplexobj
            isfortran isrealobj isscalar iterable may_share_memory ndim ones_like result_type shape
            shares_memory size tril_indices_from triu_indices_from zeros_like ndarray.device
            ndarray.dtype ndarray.flags ndarray.itemsize ndarray.nbytes ndarray.ndim ndarray.shape
            ndarray.size ndarray.strides
        """,
        "Sets whether the array can be written": "ndarray.setflags",
        "Gives a dtype": "min_scalar_type mintypecode",
        "Gives text": """
            array2string array_repr array_str format_float_positional format_float_scientific
        """,
    }
)

#: NumPy itself rejects an array of floats in these, so no gradient can reach them.
WITHOUT_FLOATS = by_name(
    {
        "Takes integers": """
            base_repr binary_repr bitwise_and bitwise_count bitwise_invert bitwise_left_shift
            bitwise_not bitwise_or bitwise_right_shift bitwise_xor gcd invert lcm left_shift
            packbits ravel_multi_index right_shift unpackbits unravel_index
        """,
        "Takes sizes": """
            bartlett blackman broadcast_shapes diag_indices empty eye hamming hanning identity
            indices mask_indices ones tri tril_indices triu_indices zeros
        """,
        "Takes dates": "busday_count busday_offset datetime_as_string is_busday isnat",
        "Takes dtypes": "datetime_data isdtype issubdtype promote_types typename",
        "Takes a file": "fromfile fromregex genfromtxt load loadtxt",
        "Reads or changes settings": """
            get_include get_printoptions getbufsize geterr geterrcall printoptions set_printoptions
            setbufsize seterr seterrcall show_config show_runtime
        """,
    }
)

SAVES = "A file cannot hold a gradient; save `pjd.stop_gradient(x)`"
BYTES = "Works on raw memory, which has no gradient; pass `pjd.stop_gradient(x)`"

#: For each: whether it maps floats to floats, the reason, and a use of it on the vector `v`.
REFUSED = {
    "frompyfunc": (
        False,
        "Its ufuncs give arrays of objects; use `vectorize`",
        "np.frompyfunc(abs, 1, 1)(v)",
    ),
    "fromstring": (False, BYTES, "np.fromstring(str(v[0]), sep=' ')"),
    "nested_iters": (False, BYTES, "np.nested_iters(v[None], [[0], [1]])"),
    "save": (False, SAVES, "np.save('v', v)"),
    "savetxt": (False, SAVES, "np.savetxt('v', v)"),
    "savez": (False, SAVES, "np.savez('v', v=v)"),
    "savez_compressed": (False, SAVES, "np.savez_compressed('v', v)"),
    "ndarray.byteswap": (False, BYTES, "v.byteswap(inplace=True)"),
    "ndarray.ctypes": (False, BYTES, "v.ctypes"),
    "ndarray.data": (False, BYTES, "v.data"),
    "ndarray.dump": (False, SAVES, "v.dump('v')"),
    "ndarray.dumps": (False, BYTES, "v.dumps()"),
    "ndarray.resize": (True, "Reallocates in place; use `np.resize` or `np.pad`", "v.resize(9)"),
    "ndarray.tobytes": (False, BYTES, "v.tobytes()"),
    "ndarray.tofile": (False, SAVES, "v.tofile('v')"),
    "ndarray.tostring": (False, BYTES, "v.tostring()"),
}

#: What to know about some differentiable ones.
NOTES = by_name(
    {
        "The size depends on the values": """
            arange compress extract polydiv polymul setdiff1d setxor1d intersect1d trim_zeros
            union1d unique unique_all unique_counts unique_inverse unique_values ndarray.compress
        """,
        "Through the weights": "bincount",
        "Through the weights and the edges": "histogram histogram2d histogramdd",
        "Through the remainder": "divmod",
        "Through the fractional part": "modf",
        "Through the mantissa": "frexp",
        "Through the first argument": "copysign nextafter",
        "Through the second argument": "heaviside",
        "Through the fill value": "full_like",
        "Through `beta`": "kaiser",
        "With the array's own dtype": "frombuffer ndarray.getfield ndarray.setfield ndarray.view",
        "The sample points must not decrease around a query": "interp",
        "In the orders `C` and `F`": "ravel reshape ndarray.flatten ndarray.ravel ndarray.reshape",
    }
)
