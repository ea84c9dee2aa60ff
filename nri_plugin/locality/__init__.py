"""Keeps ordinary pods in few L3 caches, by what they use. The daemon imports this only once it is enabled.

    caches, policy    choose each pod's caches, with no I/O and no clock
    pods              finds the ordinary pods in the engine's view, and what each needs
    counters          turns the kernel's counters into rates
    residents         keeps the policy's pods in step with the engine's, and samples them
    keeper            runs those once a second, and has the host's controller set the result
    wording, metrics  show it to people

It changes nothing in the engine, so a pinned container never has to make way for it.
"""
