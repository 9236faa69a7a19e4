# L2-LR on the 200 neurons that an L1 penalty ranks first.
class_path: layermix.probes.SparseNeurons
