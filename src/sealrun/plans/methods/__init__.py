"""A torch-free spec for each training method."""
