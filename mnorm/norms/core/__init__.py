"""What all norms share: the base class, the frame, moments, conversion and the factory."""
