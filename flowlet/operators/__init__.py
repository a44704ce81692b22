"""What each kind of step does to a batch. Operators know nothing of channels or LMDB."""
