"""Text that people read and write: files, sizes, tables and misspelt names."""
