"""One node's pods and containers: events go in, and updates and decisions come out as data.

`engine.py` handles the events, `state.py` has all that changes, and `view.py` is what others may read.
It has no I/O and no clock, and knows no runtime.
"""
