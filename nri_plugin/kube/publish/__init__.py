"""What a node writes to the API server: Events, its NodePlacement and its NodeResourceTopology.

It reads the engine's view and notices, and changes nothing on the node.
"""
