"""Geodesy"""

from geographiclib.geodesic import Geodesic

from objectives import at


@at([45.0, 5.0], [38.0, -20.0])
def place_a_hub(x):
    cities = (51.5, -0.1), (40.6, -73.8), (1.4, 104.0)
    return sum(Geodesic.WGS84.Inverse(x[0], x[1], *city)["s12"] for city in cities) / 1e6


@at([50.0, 3e6], [70.0, 5e6])
def aim_a_geodesic(x):
    end = Geodesic.WGS84.Direct(40.6, -73.8, x[0], x[1])
    return (end["lat2"] - 51.5) ** 2 + (end["lon2"] + 0.1) ** 2
