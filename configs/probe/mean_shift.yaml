# The projection on the difference of the class means (MeanDiff).
class_path: layermix.probes.MeanShift
