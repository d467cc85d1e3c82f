"""Chooses the options that a call leaves out, splits it into stages, and plans their memory.

It only reads the model, and allocates nothing.
"""
