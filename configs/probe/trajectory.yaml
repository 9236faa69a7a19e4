# The shape of the norm over depth.
class_path: layermix.probes.Trajectory
