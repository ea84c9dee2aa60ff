"""`doctor`: one file for each thing that it checks. The checks only read the node."""
