"""The commands. Each parses its flags, calls one thing and prints.

It may import any package, and none imports it. The daemon loads every command's module, so heavy imports
stay inside functions.
"""
