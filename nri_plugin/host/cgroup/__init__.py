"""Reads cgroups, and changes them through their files or through systemd, with a note of each change."""
