"""Finite elements"""

from anastruct import SystemElements

from objectives import at


@at([5000.0, 8000.0, 10.0], [9000.0, 4000.0, 14.0])
def sway_of_a_portal_frame(x):
    frame = SystemElements(EA=15000.0)
    frame.add_element([[0, 0], [0, 4]], EI=x[0])
    frame.add_element([[0, 4], [5, 4]], EI=x[1])
    frame.add_element([[5, 4], [5, 0]], EI=x[0])
    frame.add_support_fixed([1, 4])
    frame.point_load(2, Fx=x[2])
    frame.q_load(q=-5.0, element_id=2)
    frame.solve()
    return frame.get_node_displacements(2)["ux"]


@at([20000.0, 30000.0], [35000.0, 15000.0])
def size_the_bars_of_a_truss(x):
    truss = SystemElements()
    truss.add_truss_element([[0, 0], [2, 2]], EA=x[0])
    truss.add_truss_element([[2, 2], [5, 0]], EA=x[1])
    truss.add_support_hinged([1, 3])
    truss.point_load(2, Fy=-40.0)
    truss.solve()
    return truss.get_node_displacements(2)["uy"]
