"""The compiled CPU back end: a candidate's whole step as a list of calls into shape-generic kernels.

Activations are stored samples innermost, as `[group][row][16 samples]`, where a row is one element of a
sample. Every kernel is then a loop over whole vectors, whatever the widths of the layers. Lanes past the
last sample hold garbage, so whatever sums over samples must mask them.
"""
