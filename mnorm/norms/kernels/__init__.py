"""Fast paths, each beside the plain function that it equals."""
