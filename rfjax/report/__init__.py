"""Tables, plots and the papers' figures."""
