# A semantic entropy probe (Kossen et al. 2024). It needs a column `entropy`, which
# `layermix generate --sampling.n 10` writes.
class_path: layermix.probes.SEP
