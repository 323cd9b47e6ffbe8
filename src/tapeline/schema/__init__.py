"""What the recorder and the readers must agree on."""
