"""The published data sets, and corrupted and out-of-distribution test images."""
