# The paper's control for non-linearity: 256 ReLU units, dropout 0.3.
class_path: layermix.probes.MLP
