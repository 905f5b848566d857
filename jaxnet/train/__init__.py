"""Training: descent, `fit`, L-BFGS and checkpoints. Nothing here knows any particular layer."""
