"""Where the host's time went."""
