"""What the master, the workers and the simulator share: math, wire format and settings."""
