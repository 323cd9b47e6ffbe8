"""Stand-ins for a GPU and for NVIDIA's libraries, and what runs tests against them."""
