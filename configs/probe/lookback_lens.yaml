# Logistic regression on how much each head attends to the context (Chuang et al. 2024).
class_path: layermix.probes.LookbackLens
