"""A job that every process of a machine may enter. One runs it, and the others call that one over a socket."""
