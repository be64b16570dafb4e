"""Choices, and building a candidate from them."""
