"""The PyTorch back end. Importing its modules imports PyTorch."""
