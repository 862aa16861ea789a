"""Loading, rendering, prefix trees, generation and export."""
