"""Quantizing on a device, to the bits that `quant/rounding.py` gives on the host."""
