"""One controller for each kind of host setting. `host/linux.py` lists them."""
