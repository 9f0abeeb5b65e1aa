"""What held-out samples tell about an ensemble's uncertainty."""
