"""What each method trains on, and its loss."""
