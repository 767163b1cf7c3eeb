"""A gateway's part in the async queue: it passes batches to the lead, and runs their items."""
