# An early, a middle and a late layer side by side.
class_path: layermix.probes.Concat
