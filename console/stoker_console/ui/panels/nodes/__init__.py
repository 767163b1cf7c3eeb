"""The nodes screen."""
