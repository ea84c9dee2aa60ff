"""Finds the tightest set of free CPUs, as arithmetic on bit masks. It knows no rule."""
