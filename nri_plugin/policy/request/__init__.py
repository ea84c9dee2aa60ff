"""What a container asks for: its annotations, its affinity terms and its size. It knows no machine state."""
