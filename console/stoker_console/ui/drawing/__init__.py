"""Lines, boxes, bars and charts of an exact size. Nothing here knows about a fleet."""
