"""The solver, linear algebra, fast products and AUROC."""
