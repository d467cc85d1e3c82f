"""Stages, the plan and the loop. Nothing here knows of files, bars or signals."""
