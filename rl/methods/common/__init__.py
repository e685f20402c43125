"""What several methods share: reading tasks and rows, checking them, and building batches."""
