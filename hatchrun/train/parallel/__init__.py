"""The scheduler, and the workers that train several networks at once."""
