"""Plans a load: which stored tensor fills which of the model's, and what becomes of the rest."""
