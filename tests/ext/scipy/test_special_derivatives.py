"""The derivatives of SciPy's compiled functions, against mpmath's at 50 digits."""

import re
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
from helpers import ROOT
from scipy import special, stats

import pyjdiff as pjd
from pyjdiff._numpy.handlers import HANDLERS

AROUND = [-7.3, -0.99, 0, 1e-9, 0.4, 1.01, 30.5]
POSITIVE = [1e-6, 0.4, 1.01, 30.5]
FAR = [*POSITIVE, 150, 260, 1e7]
UNIT = [-1, -0.6, 0, 0.3, 1]
PARAMETER = [-40, -0.21, 0, 1e-9, 0.19, 0.7, 1 - 2**-30]
PLANE = [0.3 + 0.2j, -1.5 + 2j, 2.5 - 0.7j]
WIDE = [0j, *PLANE, 7.9 + 0.1j, 8.1 + 0j, 9 - 3j, -6 - 6j, 3e5 + 40j]


def spherical(f):
    return lambda n, x: mp.sqrt(mp.pi / (2 * x)) * f(n + 0.5, x)


def regular(sign):
    """A spherical function that is smooth through zero."""
    return lambda n, x: x**n / mp.fac2(2 * n + 1) * mp.hyp0f1(n + 1.5, sign * x * x / 4)


def faddeeva(z):
    return mp.exp(-z * z) * mp.erfc(-1j * z)


def voigt(x, sigma, gamma):
    return faddeeva((x + 1j * gamma) / (sigma * mp.sqrt(2))).real / (sigma * mp.sqrt(2 * mp.pi))


def ferrers(m, n, x):
    if m < 0 or n % 1:
        return mp.legenp(n, m, x)
    return (-1) ** m * (1 - x * x) ** (m / 2) * mp.diff(lambda t: mp.legendre(n, t), x, m)


def owens_t(h, a):
    return mp.quad(lambda t: mp.exp(-h * h * (1 + t * t) / 2) / (1 + t * t), [0, a]) / (2 * mp.pi)


def student(df, t):
    mass = mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df) / mp.sqrt(df) / mp.beta(df / 2, 0.5)
    return 0.5 + t * mass


def lower_gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def noncentral(x, df, nc):
    def term(k):
        a = mp.mpf(df) / 2 + k
        tail = (x / 2) ** a * mp.hyp1f1(a, a + 1, -x / 2) / mp.gamma(a + 1)
        return mp.exp(-nc / 2) * (nc / 2) ** k / mp.fac(k) * tail

    return sum(map(term, range(40)))


def lower_beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


#: A call with `x` for its variable, the same in mpmath, and where to try it.
CASES = [
    ("j0(x)", "besselj(0, x)", AROUND),
    ("j1(x)", "besselj(1, x)", AROUND),
    ("y0(x)", "bessely(0, x)", POSITIVE),
    ("y1(x)", "bessely(1, x)", POSITIVE),
    ("i1(x)", "besseli(1, x)", AROUND),
    ("k0(x)", "besselk(0, x)", [0.4, 30.5]),
    ("k1(x)", "besselk(1, x)", [1e-6, 30.5]),
    ("i1e(x)", "besseli(1, x) * exp(-abs(x))", [-1e5, -3, *FAR]),
    ("k0e(x)", "besselk(0, x) * exp(x)", [0.4, 150, 1e7]),
    ("k1e(x)", "besselk(1, x) * exp(x)", [0.4, 150, 1e7]),
    ("jv(0, x)", "besselj(0, x)", AROUND),
    ("jn(2, x)", "besselj(2, x)", AROUND),
    ("jv(-1.3, x)", "besselj(-1.3, x)", [*POSITIVE, 1e5]),
    ("jv(1.5, x)", "besselj(1.5, x)", PLANE),
    ("jve(1.5, x)", "besselj(1.5, x)", POSITIVE),
    ("yv(0.7, x)", "bessely(0.7, x)", PLANE),
    ("yve(0.7, x)", "bessely(0.7, x)", POSITIVE),
    ("yn(0, x)", "bessely(0, x)", [0.4, 30.5]),
    ("iv(0, x)", "besseli(0, x)", AROUND),
    ("iv(1, x)", "besseli(1, x)", AROUND),
    ("iv(2.5, x)", "besseli(2.5, x)", PLANE),
    ("ive(2.5, x)", "besseli(2.5, x) * exp(-x)", FAR),
    ("kv(0.8, x)", "besselk(0.8, x)", POSITIVE),
    ("kv(x, 0.7)", "besselk(x, 0.7)", [-2.2, 0.1, 1.5, 60.3]),
    ("kv(x, 1e-15 * x)", "besselk(x, 1e-15 * x)", [0.1, 2.5]),
    ("kve(x, 1e4 * x)", "besselk(x, 1e4 * x) * exp(1e4 * x)", [0.1, 300.5]),
    ("kn(2, x)", "besselk(2, x)", [0.4, 30.5]),
    ("kve(3.3, x)", "besselk(3.3, x) * exp(x)", FAR),
    ("kve(0.3, x)", "besselk(0.3, x) * exp(x)", [*PLANE, 1e5j]),
    ("hankel1(0.3, x)", "hankel1(0.3, x)", POSITIVE),
    ("hankel2(1.5, x)", "hankel2(1.5, x)", PLANE),
    ("hankel1e(0.3, x)", "hankel1(0.3, x) * exp(-1j * x)", FAR),
    ("hankel2e(0.3, x)", "hankel2(0.3, x) * exp(1j * x)", FAR),
    ("jvp(2, x, 2)", "besselj(2, x, 2)", AROUND),
    ("kvp(0.5, x)", "diff(lambda t: besselk(0.5, t), x)", [0.4]),
    ("spherical_jn(0, x)", "regular(-1)(0, x)", AROUND),
    ("spherical_jn(1, x)", "regular(-1)(1, x)", AROUND),
    ("spherical_jn(2, x, True)", "diff(lambda t: regular(-1)(2, t), x)", [-2, 0.4]),
    ("spherical_jn(3, x)", "regular(-1)(3, x)", PLANE),
    ("spherical_in(2, x)", "regular(1)(2, x)", AROUND),
    ("spherical_yn(1, x)", "-cos(x) / x**2 - sin(x) / x", [-2, *POSITIVE]),
    ("spherical_kn(1, x)", "pi / 2 * exp(-x) * (1 + x) / x**2", [-2, *POSITIVE]),
    ("airy(x)[0] + airy(x)[1]", "airyai(x) + airyai(x, 1)", AROUND),
    ("airy(x)[2] + airy(x)[3]", "airybi(x) + airybi(x, 1)", PLANE),
    ("struve(0, x)", "struveh(0, x)", AROUND),
    ("struve(1, x)", "struveh(1, x)", AROUND),
    ("struve(-1.5, x)", "struveh(-1.5, x)", POSITIVE),
    ("struve(-12.5, x) * 1e16", "struveh(-12.5, x) * 1e16", [0.5, 0.99]),
    ("modstruve(0.7, x)", "struvel(0.7, x)", POSITIVE),
    ("ber(x) + 2 * bei(x)", "ber(0, x) + 2 * bei(0, x)", [0, 0.4, 3]),
    ("ker(x) + 2 * kei(x)", "ker(0, x) + 2 * kei(0, x)", [3]),
    ("lambertw(x).real", "lambertw(x).real", [-0.36, 0, 1e-9, 3, 1e100]),
    ("lambertw(x, -1)", "lambertw(x, -1)", PLANE),
    ("wrightomega(x)", "lambertw(exp(x))", [-200, *AROUND, 1e9]),
    ("ellipk(x)", "ellipk(x)", PARAMETER),
    ("ellipe(x)", "ellipe(x)", PARAMETER),
    ("ellipkm1(x)", "ellipk(1 - x)", [1e-18, 0.3, 1, 9]),
    ("ellipkinc(x, 0.8)", "ellipf(x, 0.8)", AROUND),
    ("ellipeinc(x, -2)", "ellipe(x, -2)", AROUND),
    ("ellipkinc(-7.3, x)", "ellipf(-7.3, x)", PARAMETER),
    ("ellipeinc(0.9, x)", "ellipe(0.9, x)", [*PARAMETER, 1, 1.3]),
    ("ellipkinc(pi * x, x)", "ellipf(pi * x, x)", [-1.5, -0.5, 0, 0.5]),
    ("ellipeinc(pi * x, x)", "ellipe(pi * x, x)", [-1.5, -0.5, 0, 0.5]),
    ("ellipj(x, 0.6)[0]", "ellipfun('sn', x, 0.6).real", AROUND),
    ("ellipj(5 + x, x)[1]", "ellipfun('cn', 5 + x, x).real", [1e-4, 0.6]),
    ("ellipj(0.7 + x, x)[2]", "ellipfun('dn', 0.7 + x, x).real", [1e-4, 0.99]),
    ("elliprc(x, 2)", "elliprc(x, 2)", [0.1, 1.9, 2, 50]),
    ("elliprc(2, x)", "elliprc(2, x)", [-3, 0.1, 2, 2.5]),
    ("elliprf(0, x, 1)", "elliprf(0, x, 1)", [1e-12, 1, 1e9]),
    ("elliprd(x, 1, 2 * x)", "elliprd(x, 1, 2 * x)", [1e-12, 0.5, 1, 1e9, 1 + 2j]),
    ("elliprg(x, 2, 1)", "elliprg(x, 2, 1)", [1e-4, 1, 2]),
    ("elliprj(0, 1, x, x * x)", "elliprj(0, 1, x, x * x)", [1e-3, 1, 1e4]),
    ("agm(1, x)", "agm(1, x)", [1e-9, 1, 7]),
    ("hyp0f1(1.5, x)", "hyp0f1(1.5, x)", AROUND),
    ("hyp1f1(0.3, 1.7, x)", "hyp1f1(0.3, 1.7, x)", [*AROUND, -400]),
    ("hyp1f1(-1, -1, x)", "1 + x", [0, 0.4]),
    ("hyp1f1(0.3, 1.7, x)", "hyp1f1(0.3, 1.7, x)", PLANE),
    ("hyp2f1(0.3, 1.1, 2.7, x)", "hyp2f1(0.3, 1.1, 2.7, x)", PARAMETER),
    ("hyp2f1(0.3, 1.1, 2.7, x)", "hyp2f1(0.3, 1.1, 2.7, x)", PLANE),
    ("hyperu(0.3, 1.7, x)", "hyperu(0.3, 1.7, x)", POSITIVE),
    ("erf(x)", "erf(x)", PLANE),
    ("erfc(x)", "erfc(x)", PLANE),
    ("ndtr(x) + log_ndtr(x)", "(p := erfc(-x / sqrt(2)) / 2) + log(p)", PLANE),
    ("erfi(x)", "erfi(x)", [-3, 0, 0.4]),
    ("erfcx(x)", "faddeeva(1j * x)", WIDE),
    ("wofz(x)", "faddeeva(x)", [*WIDE, 3 + 40j]),
    ("dawsn(x)", "sqrt(pi) / 2 * exp(-x * x) * erfi(x)", [*AROUND, 7.9, 8.1, 1e6]),
    ("dawsn(x)", "sqrt(pi) / 2 * exp(-x * x) * erfi(x)", [*WIDE, 2 + 9j]),
    ("voigt_profile(x, 0.5, 0.01)", "voigt(x, 0.5, 0.01)", [*AROUND, 5.6, 5.7, 1e5]),
    ("voigt_profile(9, x, 0.2)", "voigt(9, x, 0.2)", [0.01, 0.7, 0.9, 30]),
    ("voigt_profile(9, 0.5, x)", "voigt(9, 0.5, x)", [0, 0.7, 30]),
    ("voigt_profile(x, -x, -0.2)", "voigt(x, -x, -0.2)", [0.3, -0.7]),
    ("voigt_profile(9, x, 9 * x)", "voigt(9, x, 9 * x)", [-0.7]),
    ("voigt_profile(x, 0, x)", "1 / (2 * pi * x)", [0.7]),
    ("voigt_profile(x, 1, 0)", "npdf(x)", [0.7, 13]),
    ("fresnel(x)[0] + 2 * fresnel(x)[1]", "fresnels(x) + 2 * fresnelc(x)", AROUND),
    ("owens_t(x, 1 + x)", "owens_t(x, 1 + x)", [0, 2]),
    ("exp1(x)", "e1(x)", [*POSITIVE, *PLANE]),
    ("expi(x)", "ei(x)", [-3, *POSITIVE]),
    ("expn(1, x) + expn(4, x)", "e1(x) + expint(4, x)", POSITIVE),
    ("sici(x)[0]", "si(x)", AROUND),
    ("sici(x)[1]", "ci(x)", PLANE),
    ("shichi(x)[0] + 2 * shichi(x)[1]", "shi(x) + 2 * chi(x)", POSITIVE),
    ("spence(x)", "polylog(2, 1 - x)", [0.4, 0.85, 1, 1.25, 30.5]),
    ("zeta(x)", "zeta(x)", [-20.3, -2, -0.4, 0, 0.4, 1.01, 30.5]),
    ("zetac(x)", "zeta(x)", [3]),
    ("zeta(x, 0.3)", "zeta(x, 0.3)", [1.01, 30.5]),
    ("zeta(2.5, x)", "zeta(2.5, x)", POSITIVE),
    ("poch(x, 3)", "x * (x + 1) * (x + 2)", [-5, -3, -2, -1, *AROUND, 1e5]),
    ("poch(x, 2 * x)", "rf(x, 2 * x)", [-1.2, 0.4, 30.5]),
    ("gamma(x) + rgamma(x)", "gamma(x) + rgamma(x)", PLANE),
    ("rgamma(x)", "rgamma(x)", [0j, -1 + 0j, -4 + 1e-9j, -2.1 + 0.1j]),
    ("loggamma(x)", "loggamma(x)", [*PLANE, -3 + 400j]),
    ("eval_legendre(0, x) + eval_legendre(1, x)", "1 + x", UNIT),
    ("eval_legendre(30, x) + eval_legendre(-4, x)", "legendre(30, x) + legendre(3, x)", UNIT),
    ("eval_legendre(1.5, x)", "legendre(1.5, x)", [-0.6, 0, 1]),
    ("eval_legendre(3, x)", "legendre(3, x)", PLANE),
    ("eval_chebyt(1, x) + eval_chebyt(-6, x)", "x + chebyt(6, x)", UNIT),
    ("eval_chebyu(5, x) + eval_chebyu(-6, x)", "chebyu(5, x) - chebyu(4, x)", UNIT),
    ("eval_chebyc(5, x) + eval_chebys(4, x)", "2 * chebyt(5, x / 2) + chebyu(4, x / 2)", UNIT),
    ("eval_sh_chebyt(5, x)", "chebyt(5, 2 * x - 1)", UNIT),
    ("eval_sh_chebyu(5, x)", "chebyu(5, 2 * x - 1)", UNIT),
    ("eval_sh_legendre(5, x)", "legendre(5, 2 * x - 1)", UNIT),
    ("eval_jacobi(4, 0.3, 2, x)", "jacobi(4, 0.3, 2, x)", UNIT),
    ("eval_sh_jacobi(4, 3, 2, x)", "jacobi(4, 1, 1, 2 * x - 1) / binomial(10, 4)", UNIT),
    ("eval_gegenbauer(5, 0.3, x)", "gegenbauer(5, 0.3, x)", [-1, 0.3]),
    ("eval_laguerre(1, x) + eval_genlaguerre(5, 0.3, x)", "laguerre(5, 0.3, x) - x", AROUND),
    ("eval_hermite(1, x) + eval_hermite(6, x)", "2 * x + hermite(6, x)", AROUND),
    ("eval_hermitenorm(3, x)", "x**3 - 3 * x", AROUND),
    ("lpmv(0, 5, x) + lpmv(2, 4, x)", "ferrers(0, 5, x) + ferrers(2, 4, x)", UNIT),
    ("lpmv(1, 4, x) + lpmv(-3, 4, x)", "ferrers(1, 4, x) + ferrers(-3, 4, x)", [-0.6, 0.3]),
    ("lpmv(2, 3.3, x) + lpmv(-1, 0.4, x)", "ferrers(2, 3.3, x) + ferrers(-1, 0.4, x)", [-0.6, 0.3]),
    ("legendre_p(4, x)[0]", "legendre(4, x)", UNIT),
    ("sph_legendre_p(3, -2, x)[0]", "spherharm(3, -2, x, 0).real", [0.4, 2]),
    ("sph_harm_y(4, 3, x, 2 * x)", "spherharm(4, 3, x, 2 * x)", [0.4, 2]),
    ("sph_harm_y(4, -1, x, 2 * x)", "spherharm(4, -1, x, 2 * x)", [0.4, 2]),
    ("sindg(x) + 2 * cosdg(x)", "sin(radians(x)) + 2 * cos(radians(x))", [0, 33, 90]),
    ("tandg(x) + 2 * cotdg(x)", "tan(radians(x)) + 2 * cot(radians(x))", [33, 100]),
    ("cbrt(x) + exp2(x) + exp10(x) + cosm1(x)", "cbrt(x) + 2**x + 10**x + cos(x)", POSITIVE),
    ("powm1(x, 2 * x) + radian(x, x * x, 1)", "x ** (2 * x) + radians(x + x * x / 60)", [0.4, 3]),
    ("inv_boxcox(2, x)", "exp(log1p(2 * x) / x)", [1e-9, 0.04, 3]),
    ("inv_boxcox1p(x, 0)", "exp(x)", AROUND),
    ("ndtri_exp(x)", "sqrt(2) * erfinv(2 * exp(x) - 1)", [-20, -1, -1e-9]),
    ("stdtr(3.5, x)", "student(3.5, x)", AROUND),
    ("stdtr(x, -1.2)", "student(x, -1.2)", [0.4, 30.5]),
    ("chdtr(x, 2 * x) + 3 * gdtrc(2, x, 1)", "lower_gamma(x / 2, x) - 3 * lower_gamma(x, 2)", [3]),
    ("fdtr(x, 3, x)", "lower_beta(x / 2, 1.5, x * x / (x * x + 3))", [0.4, 5]),
    ("chndtr(x, 2, 1.5)", "noncentral(x, 2, 1.5)", [0, 0.01, 3]),
    ("chndtr(0.01, 3, x)", "noncentral(0.01, 3, x)", [0.4, 30.5]),
    ("pdtr(2, x)", "exp(-x) * (1 + x + x * x / 2)", [0.4, 5]),
]


def slopes(f, part):
    """The derivative of the real or imaginary `part` of an elementwise `f`, along the real axis."""
    return pjd.grad(lambda t, x: np.sum(part(f(x + t))))


def first_and_second(f, x):
    zeros, found = np.zeros(len(x)), []
    for part in (np.real, np.imag) if np.iscomplexobj(f(x)) else (np.real,):
        first = slopes(f, part)
        both = pjd.jit(lambda t, x: (first(t, x), pjd.grad(lambda t: first(t, x).sum())(t)))  # noqa: B023
        found.append(np.array(both(zeros, x)))
    return found[0] + 1j * found[1] if len(found) > 1 else found[0]


def function(source, names):
    return eval(compile(f"lambda x: {source}", "model.py", "eval"), names)


@pytest.mark.parametrize(("call", "peer", "points"), CASES, ids=[case[0] for case in CASES])
def test_two_derivatives(call, peer, points):
    names = {name: getattr(special, name) for name in special.__all__}
    f, g = function(call, names | {"pi": np.pi}), function(peer, vars(mp) | globals())
    x = np.array(points) + 0.0
    expected = []
    with mp.workdps(50):
        for point in map(mp.mpmathify, x.tolist()):
            h = mp.mpf(10) ** -15 * (1 if abs(point) in (0, 1e-9) else abs(point))
            below, at, above = g(point - h), g(point), g(point + h)
            expected.append([(above - below) / (2 * h), (above - 2 * at + below) / h**2])
    found, expected = first_and_second(f, x), np.array(expected, complex).T
    # A derivative that passes through zero is judged beside the other one.
    slack = 1e-14 * np.where(abs(x) < 100, abs(expected).max(0).clip(max=1), 0) + 1e-19 * (
        abs(x) < 1.5
    )
    is_near = abs(found - expected) <= [[1e-10], [1e-8]] * abs(expected) + slack
    assert is_near.all(), (np.argwhere(~is_near).tolist(), found[~is_near], expected[~is_near])


def test_every_function_with_a_rule_is_tested_and_in_the_manual():
    pjd.grad(special.j0)(0.0)
    page = (ROOT / "docs/reference/scipy-coverage.md").read_text()
    tests = " ".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    for module in special, stats:
        members = {name: vars(module).get(name) for name in module.__all__ if name != "psi"}
        names = [name for name, f in members.items() if callable(f) and f in HANDLERS]
        assert [x for x in names if f"`{x}`" not in page and not x.startswith("eval_")] == []
        assert [x for x in names if not re.search(rf"\b{x}[(,.]", tests)] == []
