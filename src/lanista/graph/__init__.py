"""Capturing what a model computes, and analyses of it."""
