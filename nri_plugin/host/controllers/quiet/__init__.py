"""Keeps interrupts, load balancing and deep sleep off quiet CPUs, through /proc/irq, sysfs and cgroups."""
