"""What a job may tell the outside world only once a checkpoint is durable: output, and acknowledgements."""
