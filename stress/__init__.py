"""Jobs of every kind under faults, and a checker that is independent of the code that ran them."""
