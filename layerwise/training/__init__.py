"""Carries out a plan. ``run.py`` goes through the stages, and ``stage.py`` through the batches."""
