"""Searches for the ridge, activation, loss or other parameters with the least test error."""
