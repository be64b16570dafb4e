"""Fast paths that train candidates as the reference trainer would."""
