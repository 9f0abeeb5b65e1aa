"""What the owner of a trained ensemble does with new images: evaluate, calibrate, explain, pick."""
