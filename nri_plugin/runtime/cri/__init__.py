"""The Container Runtime Interface: all of CRI mode, and the calls that NRI mode borrows.

Start at `serve.py`. Only the two `*_channel.py` modules import a gRPC library, each on first use.
"""
