"""Who holds which CPUs and memory, and what is reserved for pods to come. It knows no rule."""
