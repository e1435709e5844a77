"""The commands behind tools/datasets. None imports PyTorch."""
