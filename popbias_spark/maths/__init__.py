"""Formulas and solvers on NumPy and SciPy. Nothing here imports pyspark."""
