# Layers averaged at three strides.
class_path: layermix.probes.MSTP
