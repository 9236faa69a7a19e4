"""One typed function a command, which both the command line and `layermix.NAME` call.

A command checks what it was given before it imports torch, so its heavy imports are lazy.
Its annotations are kept as text, since reading its signature would otherwise run those imports.
"""

COMMANDS = {
    "train": "Cross-validate a probe and save a detector. This is the default.",
    "evaluate": "Measure a saved detector on labelled rows.",
    "score": "Score a file with a detector.",
    "serve": "Score answers and streams over HTTP.",
    "compare": "Evaluate many methods on the same folds.",
    "study": "Rerun one of the paper's analyses, or all of them.",
    "generate": "Have the model answer questions, and label its answers.",
    "adapt": "Refit a detector for a new domain.",
    "runs": "Put finished runs side by side.",
    "extract": "Fill the activation cache and stop.",
    "cache": "List or remove cached activations.",
}
"""Each is the function of that name in the module of that name."""
