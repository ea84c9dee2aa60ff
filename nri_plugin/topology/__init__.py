"""What the machine is: CPU sets and domains, and their readers for sysfs and Windows. It only reads."""
