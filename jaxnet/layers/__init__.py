"""The layers, one family to a file, each with its forward and backward rule side by side."""
