"""Widgets that show drawn lines and repaint only those that changed."""
