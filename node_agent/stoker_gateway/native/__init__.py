"""The backend for Stoker's own workers, which take token ids."""
