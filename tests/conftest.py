from hypothesis.internal.conjecture import providers

# Hypothesis mixes in the constants of every loaded module, so one seed would differ with what else is run.
providers._get_local_constants = lambda: providers._local_constants
