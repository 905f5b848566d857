"""All that is particular to PyTorch. It is imported only once a check has met a tensor."""

import torch

if torch.__version__ < "2.7.0.dev0":  # it compares as a version, not as text
    raise ImportError(f"jaxnet found PyTorch {torch.__version__}, expected 2.7 or later")
