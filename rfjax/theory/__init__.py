"""The high-dimensional limit: the saddle problem and what follows from it."""
