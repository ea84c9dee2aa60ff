"""Reads, places, refuses and recognises a container, by calling the rules. It leaves the ledger as it was."""
