"""Puts a grant into words, after the reply has gone. It changes nothing."""
