"""All that is particular to PyTorch. It is imported only once a check has met a tensor."""
