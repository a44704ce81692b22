"""Taking checkpoints, recovering from them, and publishing the output they hold."""
