# A neural ODE over depth.
class_path: layermix.probes.NODE
