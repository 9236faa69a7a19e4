# A semantic entropy probe (Kossen et al. 2024). It needs a column `entropy`.
class_path: layermix.probes.SEP
