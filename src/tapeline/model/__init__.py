"""What the events mean: phases, steps, and the line and layer that each is charged to."""
