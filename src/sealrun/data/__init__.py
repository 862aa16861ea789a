"""File readers, row shapes and the order of rows."""
