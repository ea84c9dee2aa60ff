"""Quiet CPUs: keeps interrupts, load balancing and deep sleep off the CPUs of containers that ask."""
