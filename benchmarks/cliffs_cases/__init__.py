"""The cases of benchmarks/cliffs.py, by family."""

from cliffs_cases import algorithms, arrays, indexed, loops, networks

FAMILIES = arrays.FAMILIES | networks.FAMILIES | loops.FAMILIES | algorithms.FAMILIES
FAMILIES |= indexed.FAMILIES
