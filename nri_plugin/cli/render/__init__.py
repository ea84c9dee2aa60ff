"""Draws a node, a container's explanation and a fleet, as text. It takes data, and reads nothing itself."""
