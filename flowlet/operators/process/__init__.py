"""The operator behind `process`, and the state and timers that its functions see."""
