"""Finite elements"""

import numpy as np
from skfem import Basis, BilinearForm, ElementTriP1, LinearForm, MeshTri, condense, solve
from skfem.helpers import dot, grad
from skfem.models.poisson import laplace, unit_load

from objectives import at

MESH = MeshTri().refined(2)
BASIS = Basis(MESH, ElementTriP1())


@at([1.0, 0.5], [2.0, -0.4])
def identify_a_conductivity(x):
    @BilinearForm
    def conduction(u, v, w):
        return (x[0] + x[1] * w.x[0]) * dot(grad(u), grad(v))

    @LinearForm
    def heating(v, w):
        return 1.0 * v

    system = condense(conduction.assemble(BASIS), heating.assemble(BASIS), D=BASIS.get_dofs())
    return np.sum((solve(*system) - 0.02) ** 2)


@at([1.5, 0.8], [1.1, 1.3])
def torsion_of_a_section(x):
    basis = Basis(MESH.scaled([x[0], x[1]]), ElementTriP1())
    load = unit_load.assemble(basis)
    return load @ solve(*condense(laplace.assemble(basis), load, D=basis.get_dofs()))
