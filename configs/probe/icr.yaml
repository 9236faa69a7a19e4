# ICR-Offline: norm ratios and cosines of adjacent layers.
class_path: layermix.probes.ICR
