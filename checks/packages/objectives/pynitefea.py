"""Finite elements"""

from Pynite import FEModel3D

from objectives import at


def _cantilever(length, inertia):
    model = FEModel3D()
    model.add_node("root", 0, 0, 0)
    model.add_node("tip", length, 0, 0)
    model.add_material("steel", 29000.0, 11200.0, 0.3, 2.836e-4)
    model.add_section("section", 20.0, 100.0, inertia, 250.0)
    model.add_member("beam", "root", "tip", "steel", "section")
    model.def_support("root", True, True, True, True, True, True)
    return model


@at([150.0, 5.0], [220.0, 8.0])
def deflection_of_a_cantilever(x):
    model = _cantilever(120.0, x[0])
    model.add_node_load("tip", "FY", -x[1])
    model.analyze_linear()
    return model.nodes["tip"].DY["Combo 1"]


@at([120.0, 0.1], [160.0, 0.25])
def moment_against_span(x):
    model = _cantilever(x[0], 150.0)
    model.def_support("tip", False, True, True, False, False, False)
    model.add_member_dist_load("beam", "Fy", -x[1], -x[1])
    model.analyze()
    return model.members["beam"].moment("Mz", 10.0)
