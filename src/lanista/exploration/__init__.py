"""Strategies: which candidates to try, from choices and scores alone."""
