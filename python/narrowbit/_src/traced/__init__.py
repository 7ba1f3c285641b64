"""Finds the matmuls of weights in a traced program, and quantizes them."""
