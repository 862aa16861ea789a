"""What each training method adds to a plan."""
