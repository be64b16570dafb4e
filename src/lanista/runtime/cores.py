"""Counting cores. The solvers do that too, so this module does not import PyTorch."""


def core_count() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    from joblib import cpu_count

    return cpu_count()
