# For `layermix compare`: every method's C set to the paper's (its Table 4).
matched_C: 0.001
