"""The search loop, its budget, its store and its workers."""
