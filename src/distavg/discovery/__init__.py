"""Find: from what the user typed to checkpoints, with their sections, steps and scores."""
