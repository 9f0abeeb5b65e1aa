"""Image files, from finding and decoding them to arrays of pixels in a cache."""
