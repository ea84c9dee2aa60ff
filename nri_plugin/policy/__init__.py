"""From config and annotations to a request, and from a request to a grant. No I/O, no clock.

Each part uses only those after it: explain, allocator, rules, search, ledger, request.
"""
