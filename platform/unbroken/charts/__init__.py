"""Charts as plain geometry: ticks and marks on a unit square.

Runs and sweeps build them. The report's templates show them as SVG, and `png.py` as a picture.
"""
