"""The numbers on screen, worked out from a `FleetView` alone: no clock, no styling."""
