"""The parts of Mooncake Store that an agent runs: its master, and a process that lends it memory and SSD."""
