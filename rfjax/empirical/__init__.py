"""Finite fits and simulations. Nothing here uses the asymptotic theory."""
