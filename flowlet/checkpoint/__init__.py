"""Taking checkpoints, and recovering from them."""
