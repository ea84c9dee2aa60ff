"""The containers of pods and containers, in terms that belong to no runtime."""
