"""What the flight recorder keeps, and the ways to read it."""
