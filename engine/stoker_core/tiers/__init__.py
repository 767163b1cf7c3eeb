"""The KV cache below the device: host RAM, disk and the cluster's store, and the movement of blocks between them."""
