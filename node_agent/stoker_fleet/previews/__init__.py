"""What a change would do, worded by the client. The lead words those that need planning."""
