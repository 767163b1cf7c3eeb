"""Who a request is from, whether it may run, and what it used."""
