"""Kernels in C, built by the system's compiler. Without one, the NumPy kernels beside this package do everything."""
