"""A trained ensemble: predicting, calibrating, saving and exporting."""
