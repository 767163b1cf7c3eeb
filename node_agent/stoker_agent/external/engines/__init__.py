"""What differs between engines: one module for each, behind `base.Driver`."""
