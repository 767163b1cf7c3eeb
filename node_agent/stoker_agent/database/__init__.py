"""Where the lead keeps the fleet's state: SQLite files beside it, or PostgreSQL."""
