"""Records the fleet, for replay and export."""
