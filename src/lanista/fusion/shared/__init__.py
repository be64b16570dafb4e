"""Common sub-expression elimination: frozen parts of a model run once for each example, for all candidates."""
