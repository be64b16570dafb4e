"""Placers that learn by policy gradient. They import PyTorch."""
