"""The commands behind tools/datasets. Each has a `main(argv)`, and none imports PyTorch."""
